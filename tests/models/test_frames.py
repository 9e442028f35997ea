from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lit_ceq import create_model, equivariance_error, load
from lit_ceq.color import shift_hue
from lit_ceq.color.frames import HUE_MOMENT_FLOOR, hue_moment
from lit_ceq.names import FrameName
from lit_ceq.nn import Frame, Group, Lift
from tests.support import relative_error, train_here


def sensitive(group="none", **options):
    """A model whose batch norms fit its input, so that its logits depend on the image."""
    model = create_model("z2cnn", group, **options)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(photos(16))
    return model.eval().requires_grad_(False)


def photos(count):
    """Smooth 8-bit images with a color cast, and with exact zeros as real ones have."""
    images = F.interpolate(torch.rand(count, 3, 7, 7), 28, mode="bilinear") * 1.2 - 0.2
    return (images.clamp(0, 1) * (0.5 + torch.rand(count, 3, 1, 1) / 2) * 255).round() / 255


@given(group=st.sampled_from(["none", "hue3", "hue4-sat3", "p4"]), turns=st.floats(0, 1))
def test_a_hue_frame_is_exact_at_any_angle(group, turns):
    model, images = sensitive(group, frame="hue"), photos(3)
    assert (model(shift_hue(images, turns)) - model(images)).abs().max() < 1e-4


def test_a_hue_group_alone_is_not():
    model, images = sensitive("hue3"), photos(3)
    assert (model(shift_hue(images, 1 / 6)) - model(images)).abs().max() > 0.05


@pytest.mark.parametrize("order", [1, 3])
def test_a_hue_frame_is_exact_just_above_its_floor(order):
    model = sensitive(f"hue{order}", frame="hue")
    half = photos(8)[..., :14]
    images = torch.cat([half, shift_hue(half, 0.5 / order)], 3)  # the halves' moments cancel
    images[:, :, 0] = 0
    images[:, 0, 0] = 1.1 * HUE_MOMENT_FLOOR * 28
    assert (hue_moment(images, order).norm(dim=1) / HUE_MOMENT_FLOOR - 1.1).abs().max() < 0.01
    for turns in (0.1, 0.37, 0.8):
        assert (model(shift_hue(images, turns)) - model(images)).abs().max() < 1e-4


@given(
    gains=st.lists(st.floats(0.3, 1), min_size=3, max_size=3),
    gammas=st.lists(st.floats(0.4, 2.5), min_size=3, max_size=3),
)
def test_a_stain_frame_cancels_each_channels_gain_and_gamma(gains, gammas):
    model, images = sensitive(frame="stain"), photos(8)
    assert (images == 0).any()
    gain, gamma = (torch.tensor(values).view(3, 1, 1) for values in (gains, gammas))
    logits = model(images)
    assert (model(gain * images**gamma) - logits).abs().max() < logits.std(0).mean() / 1000


def test_a_gray_frame_cancels_brightness_and_contrast():
    images = photos(2)
    framed = Frame("gray")(images)
    assert torch.equal(framed[:, 0], framed[:, 2])
    assert relative_error(Frame("gray")(0.2 + 0.5 * images), framed) < 1e-5


def stained(dye, count):
    amounts = torch.rand(count, 1, 8, 8) * torch.rand(count, 1, 1, 1) + 0.1
    return (-amounts * (torch.tensor(dye).view(3, 1, 1) + 0.03 * torch.randn(count, 3, 1, 1))).exp()


def test_a_familiar_frame_keeps_the_training_colors_and_grays_any_other():
    pink, purple = (0.4, 0.9, 0.5), (0.7, 1.0, 0.3)
    frame, gray = Frame("familiar"), Frame("gray")
    own, other = stained(pink, 100), stained(purple, 100)
    assert torch.equal(frame(own), gray(own))  # until it has seen any
    frame.fit(stained(pink, 200))
    colored = (frame(own) - gray(own)).abs().amax((1, 2, 3)) > 0.01
    assert colored.float().mean() > 0.9
    assert torch.equal(frame(other), gray(other))
    assert torch.equal(frame(own[:1]), frame(own)[:1])


def test_a_run_stores_the_colors_that_are_familiar_to_it(tiny, tmp_path):
    words = ["model.frame=familiar", "data.hues.train=[0,20]", "trainer.max_steps=1"]
    frame = load(train_here(tmp_path, *tiny, *words).path).frame
    red = torch.rand(1, 1, 28, 28) * 0.25 * torch.tensor([1, 0.15, 0]).view(3, 1, 1)
    assert frame(red).std(1).mean() > 0.01
    assert frame(red.roll(2, 1)).std(1).max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", get_args(FrameName))
def test_frames_are_finite_on_flat_and_hue_balanced_images(name, dtype):
    flat = torch.tensor([0.0, 0.5, 1.0]).view(3, 1, 1, 1).expand(3, 3, 1, 3)
    images = torch.cat([flat, torch.eye(3).view(1, 3, 1, 3)]).to(dtype).requires_grad_()
    framed, pose = Frame(name).with_pose(images)
    (gradient,) = torch.autograd.grad(framed.sum() + pose.sum(), images)
    assert pose.shape == (4, Frame(name).pose_size)
    assert all(tensor.isfinite().all() for tensor in (framed, pose, gradient))
    assert framed.min() >= 0
    assert framed.max() <= 1


@pytest.mark.parametrize("name", get_args(FrameName))
def test_frames_refuse_normalized_input(name):
    with pytest.raises(ValueError, match="do not normalize"):
        Frame(name)(torch.randn(1, 3, 4, 4))


@pytest.mark.parametrize(("group", "frame"), [("hue3-p4", None), ("p4", "hue"), ("p4", "stain")])
def test_a_color_head_sees_color_but_not_turns(group, frame):
    model, images = sensitive(group, frame=frame, head="color"), photos(3)
    changed = images * 0.5 if frame == "stain" else images.roll(1, 1)
    assert (model(changed) - model(images)).abs().max() > 0.01
    assert equivariance_error(model, images, along="p4") < 1e-5


def test_a_reflected_lift_is_a_cycle_but_not_on_images_that_it_has_reflected():
    group = Group("lum4", edges="reflect")
    gray = torch.full((1, 3, 1, 1), 0.25)
    assert Lift(group)(gray)[:, 0].flatten().tolist() == [0.25, 0.75, 0.75, 0.25]
    # One step up reflects nothing, and the orbit rolls. Two steps run it backwards.
    one, two = (Lift(group)(group.act(gray, {"lum": torch.tensor(n)})) for n in (1.0, 2.0))
    assert torch.equal(one, Lift(group)(gray).roll(-1, 0))
    assert equivariance_error(Lift(group), photos(2)) > 0.1
    assert two[:, 0].flatten().tolist() == [0.75, 0.75, 0.25, 0.25]
