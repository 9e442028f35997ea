"""What goes on along the group axis of any network that holds a ``Lift``."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_ceq.diagnostics.running import outputs
from lit_ceq.errors import UserError
from lit_ceq.nn import Group, Lift
from lit_ceq.nn.groups import Factor

MAX_SHIFTS = 5
SMALLEST_SHOWN_SIDE = 8


class Trace(NamedTuple):
    """One image's way through a network. All but the first have a leading axis per factor."""

    framed: Tensor
    copies: Tensor
    maps: Tensor  # the deepest that are large enough to look at
    features: Tensor  # the last on the group


class Motion(NamedTuple):
    """An image at several elements of one factor, with the other factors at their identity."""

    factor: Factor
    elements: list[int]
    images: Tensor  # (shift, 3, height, width)
    maps: Tensor  # (shift, position, channels, height, width)
    features: Tensor  # the same


class FeatureErrors(NamedTuple):
    factor: Factor
    elements: list[int]
    errors: Tensor  # (shift, position). NaN where features enter from outside a window


def lift_of(model: nn.Module) -> Lift:
    lift = next((module for module in model.modules() if isinstance(module, Lift)), None)
    if lift is None or not color_factors(lift.group):
        raise UserError("The model lifts to no color group, so it has no group axis to show.")
    return lift


def color_factors(group: Group) -> list[Factor]:
    return [factor for factor in group.colors if factor.order > 1]


def trace(model: nn.Module, image: Tensor, framed: Tensor | None = None) -> Trace:
    """Run one image, (3, height, width). ``framed`` takes the place of what reaches the lift."""
    lift, seen = lift_of(model), {}

    def before_lift(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        seen["framed"] = inputs[0] if framed is None else framed[None].to(inputs[0])
        return seen["framed"]

    def after(module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4 and len(output) == lift.group.order:
            seen["features"] = output
            if module is lift:
                seen["copies"] = seen["maps"] = output.clone()
            elif min(output.shape[2:]) >= SMALLEST_SHOWN_SIDE:
                seen["maps"] = output

    with ExitStack() as hooks:
        hooks.enter_context(lift.register_forward_pre_hook(before_lift))
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(after))
        outputs(model, image[None])
    orders = [factor.order for factor in lift.group.factors]
    stacks = (seen[name].float().cpu().unflatten(0, orders) for name in Trace._fields[1:])
    return Trace(seen["framed"][0].float().cpu(), *stacks)


def motions(model: nn.Module, image: Tensor) -> list[Motion]:
    """Shift an image along each color factor. The shift follows the frame, which would undo it."""
    group, copies = lift_of(model).group, trace(model, image).copies

    def along(factor: Factor, stack: Tensor) -> Tensor:
        return stack[tuple(slice(None) if f is factor else f.identity for f in group.factors)]

    result = []
    for factor in color_factors(group):
        first = max(factor.identity - MAX_SHIFTS // 2, 0)
        elements = list(range(first, min(first + MAX_SHIFTS, factor.order)))
        shifted = along(factor, copies)[elements]  # the lifted copies are the shifted images
        traces = [trace(model, image, each) for each in shifted]
        maps = torch.stack([along(factor, each.maps) for each in traces])
        features = torch.stack([along(factor, each.features) for each in traces])
        result.append(Motion(factor, elements, shifted, maps, features))
    return result


def feature_errors(model: nn.Module, images: Tensor) -> dict[str, FeatureErrors]:
    """Measure, by factor, how far the last feature maps are from merely moving along the axis."""
    errors = {}
    for same in zip(*(motions(model, image) for image in images), strict=True):
        factor, elements = same[0].factor, same[0].elements
        features = torch.stack([motion.features for motion in same], 2)
        errors[factor.kind] = FeatureErrors(factor, elements, moved_errors(same[0], features))
    return errors


def moved_errors(motion: Motion, features: Tensor) -> Tensor:
    """Compare each (shift, position) with the unshifted features that should have moved there."""
    features = features.flatten(2).double()
    unshifted = features[motion.elements.index(motion.factor.identity)]
    errors = torch.full(features.shape[:2], np.nan, dtype=features.dtype)
    for row, element in enumerate(motion.elements):
        target, source = motion.factor.taps()[element].nonzero().T
        size = unshifted[source].norm(dim=1).clamp(min=1e-12)
        errors[row, target] = (features[row, target] - unshifted[source]).norm(dim=1) / size
    return errors
