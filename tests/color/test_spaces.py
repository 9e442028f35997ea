import colorsys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_ceq import color

levels = st.integers(0, 255).map(lambda level: level / 255)
colors = st.tuples(levels, levels, levels)
amounts = st.floats(-1, 1)
SHIFTS = [color.shift_hue, color.shift_saturation, color.shift_luminance]


def pixel(values):
    return torch.tensor(values, dtype=torch.float64).view(3, 1, 1)


def values(image):
    return image.flatten().tolist()


@given(colors)
def test_conversions_agree_with_colorsys(rgb):
    hue, lightness, saturation = colorsys.rgb_to_hls(*rgb)
    hsv, hsl = colorsys.rgb_to_hsv(*rgb), (hue, saturation, lightness)
    assert values(color.rgb_to_hsv(pixel(rgb))) == pytest.approx(hsv)
    assert values(color.rgb_to_hsl(pixel(rgb))) == pytest.approx(hsl)
    assert values(color.hsv_to_rgb(pixel(hsv))) == pytest.approx(rgb)
    assert values(color.hsl_to_rgb(pixel(hsl))) == pytest.approx(rgb)


@given(colors.filter(lambda rgb: len(set(rgb)) > 1), amounts, amounts, amounts)
def test_shifts_agree_with_colorsys(rgb, turns, more_saturation, more_light):
    def clipped(value):
        return min(max(value, 0), 1)

    h, s, v = colorsys.rgb_to_hsv(*rgb)
    in_hsv = ((h + turns) % 1, clipped(s + more_saturation), clipped(v + more_light))
    h, lightness, s = colorsys.rgb_to_hls(*rgb)
    in_hls = ((h + turns) % 1, clipped(lightness + more_light), clipped(s + more_saturation))
    for space, expected in (
        ("hsv", colorsys.hsv_to_rgb(*in_hsv)),
        ("hsl", colorsys.hls_to_rgb(*in_hls)),
    ):
        shifted = color.shift_color(pixel(rgb), turns, more_saturation, more_light, space)
        assert values(shifted) == pytest.approx(expected, abs=1e-9)


def test_a_third_of_a_turn_rolls_the_channels():
    images = torch.rand(2, 3, 5, 7)
    torch.testing.assert_close(color.shift_hue(images, 1 / 3), images.roll(1, dims=1))


def test_each_image_can_have_its_own_amount():
    images, turns = torch.rand(3, 3, 4, 4), torch.tensor([0.1, 0.5, -0.3])
    alone = [color.shift_hue(image, float(t)) for image, t in zip(images, turns, strict=True)]
    torch.testing.assert_close(color.shift_hue(images, turns), torch.stack(alone))


@pytest.mark.parametrize("space", ["hsv", "hsl"])
def test_gray_stays_gray(space):
    gray = torch.linspace(0, 1, 9).expand(3, 1, 9)
    assert torch.equal(color.shift_saturation(gray, 0.5, space), gray)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("space", ["hsv", "hsl"])
def test_values_and_gradients_are_finite_at_gray_black_and_white(dtype, space):
    images = torch.tensor([0, 0.5, 1], dtype=dtype).expand(3, 1, 3).clone().requires_grad_()
    convert = color.rgb_to_hsv if space == "hsv" else color.rgb_to_hsl
    for output in (convert(images), color.shift_color(images, 0.2, 0.1, 0.1, space)):
        (gradient,) = torch.autograd.grad(output.sum(), images)
        assert output.dtype == dtype
        assert output.isfinite().all()
        assert gradient.isfinite().all()


@pytest.mark.parametrize("shift", SHIFTS)
def test_gradients_are_right(shift):
    images = torch.rand(1, 3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: shift(x, 0.07), images)


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x * 255, "Divide 8-bit"),
        (lambda x: x * 2 - 1, "do not normalize"),
        (lambda x: (x * 255).byte(), "uint8"),
        (lambda x: x.permute(0, 2, 3, 1), "height, width"),
        (lambda x: x * torch.nan, "nan"),
    ],
)
def test_input_that_a_shift_would_corrupt_is_refused(shift, spoil, message):
    with pytest.raises(ValueError, match=message):
        shift(spoil(torch.rand(2, 3, 4, 4)), 0.1)
