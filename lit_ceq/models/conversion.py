"""Turning a plain network's convolutions into group convolutions, in place.

With the group in the batch, every other layer is equivariant as it stands.
"""

import copy

import torch
from timm.layers import Conv2dSame, pad_same
from torch import Tensor, nn

from lit_ceq.errors import UserError
from lit_ceq.nn import Group, GroupConv2d
from lit_ceq.nn.check import relative_error
from lit_ceq.nn.groups import identity_index
from lit_ceq.nn.plain import is_wide_depthwise

CHECK_TOLERANCE = 1e-3


class SameGroupConv2d(GroupConv2d):
    """Pads as TensorFlow does, by what the input's size calls for."""

    def forward(self, features: Tensor) -> Tensor:
        stride, _, dilation, _ = self.geometry
        return super().forward(pad_same(features, [*self.kernel_size], [*stride], [*dilation]))


@torch.no_grad()
def convert(network: nn.Module, group: Group) -> nn.Module:
    """Put each filter on the identity tap, so that each copy starts as the original network.

    Convolutions of other classes may compute anything. They stay, shared by the copies.
    Without a group, only the layers that train faster as ours are replaced.
    """
    for name, layer in list(network.named_modules()):
        kind = {nn.Conv2d: GroupConv2d, Conv2dSame: SameGroupConv2d}.get(type(layer))
        if not kind or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            continue
        if group.factors or is_wide_depthwise(layer.weight, layer.groups):
            channels = (layer.in_channels, layer.out_channels)
            geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
            conv = kind(group, *channels, layer.kernel_size, *geometry, bias=False)
            conv.bias = layer.bias
            group.unfold(conv.weight.zero_())[identity_index(group.factors)] = layer.weight
            network.set_submodule(name, conv)
    return network


@torch.no_grad()
def check_conversion(network: nn.Module, name: str) -> None:
    """Refuse a network that conversion changes, or that is not equivariant afterwards.

    What can go wrong does not depend on the group, so the smallest one stands for all.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        probe, pair = copy.deepcopy(network).eval(), torch.randn(2, 2, 3, 64, 64)
        for parameter in probe.parameters():
            if parameter.ndim == 1:  # a residual branch that starts at zero would hide a fault
                parameter.masked_fill_(parameter.abs() < 0.01, 0.1)
        try:
            original = probe(pair.flatten(0, 1))
            errors = [relative_error(convert(probe, Group("hue2"))(pair.flatten(0, 1)), original)]
            for layer in probe.modules():
                if isinstance(layer, GroupConv2d):
                    own, other = layer.weight.chunk(2)
                    other.copy_(0.1 * own)
            # With its copies swapped, and without the other image, which must not matter.
            together, alone = probe(pair.flatten(0, 1)), probe(pair[:, 0].flip(0))
            errors.append(relative_error(alone.flip(0), together[::2]))
        except (AttributeError, RuntimeError, TypeError) as error:
            raise _refusal(name, str(error).splitlines()[0]) from error
    if not all(error < CHECK_TOLERANCE for error in errors):
        raise _refusal(name, f"its output is off by {max(errors):.1%}")


def _refusal(name: str, cause: str) -> UserError:
    return UserError(
        f"{name} cannot be converted to group convolutions: {cause}. Use group 'none' with a "
        "frame, or another model."
    )
