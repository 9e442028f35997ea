"""Group convolution."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_ceq.errors import unknown
from lit_ceq.nn.fast import FastGroupConv, Geometry, SpreadWeight, shared_transforms
from lit_ceq.nn.groups import Group, convolution_table

Pair = int | tuple[int, int]
Algorithm = Literal["auto", "dense", "fast"]

# Up to this many channels over all elements, separate convolutions cannot fill their vectors.
WIDEST_DENSE = 64


class GroupConv2d(nn.Module):
    """``nn.Conv2d`` over space and a group, on (order × batch, channels, height, width).

    Channels are counted per group element. ``weight`` stacks one ordinary filter bank per tap,
    as (order × out_channels, in_channels / groups, height, width), and the bias is shared by
    all elements. The algorithms give the same result from the same weights.

    >>> GroupConv2d("hue3", 4, 8, 3, padding=1)(torch.rand(3 * 2, 4, 5, 5)).shape
    torch.Size([6, 8, 5, 5])
    """

    tap: Tensor
    gain: Tensor
    frozen_filters: Tensor | None

    def __init__(
        self,
        group: Group | str,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        algorithm: Algorithm = "auto",
    ) -> None:
        super().__init__()
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups={groups} must divide {in_channels} and {out_channels}.")
        if algorithm not in ("auto", "dense", "fast"):
            raise unknown("algorithm", algorithm, ["auto", "dense", "fast"])
        self.group = Group.of(group)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = _pair(kernel_size)
        self.geometry = Geometry(_pair(stride), _pair(padding), _pair(dilation), groups)

        order = self.group.order
        shape = (order * out_channels, in_channels // groups, *self.kernel_size)
        bound = 1 / math.sqrt(order * math.prod(shape[1:]))
        weight = torch.empty(shape).uniform_(-bound, bound)
        self.weight = nn.Parameter(weight.to(memory_format=torch.channels_last))
        self.bias = (
            nn.Parameter(torch.empty(out_channels).uniform_(-bound, bound)) if bias else None
        )

        gain, tap = convolution_table(self.group.factors).max(0)
        self.register_buffer("tap", tap.to(weight.device), persistent=False)
        self.register_buffer("gain", gain.to(weight), persistent=False)
        self.register_buffer("frozen_filters", None, persistent=False)
        fast = order > 1 and (
            self._fast_form_pays() if algorithm == "auto" else algorithm == "fast"
        )
        self.transforms = shared_transforms(self.group.factors, False) if fast else None

    def _fast_form_pays(self) -> bool:
        """Decide from the layer's shape alone, so that a resumed run decides the same."""
        width = max(self.in_channels, self.out_channels) // self.geometry.groups
        return self.group.order * width > WIDEST_DENSE

    def compile_transforms(self) -> None:
        """Use compiled kernels for the fast form's transforms. They build on first use."""
        if self.transforms is not None:
            self.transforms = shared_transforms(self.group.factors, True)

    def freeze(self) -> None:
        """Expand or transform the weight once and for all. The layer can no longer train."""
        self.requires_grad_(False)
        self.frozen_filters = _channels_last(self._filters().detach())

    def forward(self, features: Tensor) -> Tensor:
        device, dtype = features.device.type, self.weight.dtype
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            filters = self._filters() if self.frozen_filters is None else self.frozen_filters
            output = self._convolve(features.to(dtype), filters.to(dtype))
        return output if self.bias is None else output.add_(self.bias.to(dtype)[:, None, None])

    def _filters(self) -> Tensor:
        if self.group.order == 1:
            return self.weight
        if self.transforms is not None:
            return SpreadWeight.apply(self.weight, self.transforms)
        taps = self.weight.unflatten(0, (self.group.order, self.geometry.groups, -1))
        links = taps[self.tap] * self.gain[:, :, None, None, None, None, None]
        # From (output element, input element, conv group, out, in, ...) to conv2d's order.
        return links.permute(2, 0, 3, 1, 4, 5, 6).flatten(3, 4).flatten(0, 2)

    def _convolve(self, features: Tensor, filters: Tensor) -> Tensor:
        geometry, order = self.geometry, self.group.order
        if order == 1:
            return F.conv2d(_channels_last(features), filters, None, *geometry)
        if self.kernel_size == (1, 1) and geometry.padding == (0, 0) and geometry.stride != (1, 1):
            # Skipped pixels need no transform. Unlike a slice, this keeps gradients channels last.
            features = F.avg_pool2d(features, 1, geometry.stride)
            geometry = geometry._replace(stride=(1, 1))
        pixels = self.group.unfold(features.permute(0, 2, 3, 1))
        if self.transforms is not None:
            return FastGroupConv.apply(features, filters, self.transforms, geometry)
        # Dense: move the group beside the channels, convolve once, and move it back.
        wide = torch.cat(pixels.unflatten(-1, (geometry.groups, -1)).unbind(), -1).flatten(3)
        output = F.conv2d(wide.permute(0, 3, 1, 2), filters, None, *geometry).permute(0, 2, 3, 1)
        elements = output.unflatten(-1, (geometry.groups, order, -1)).unbind(-2)
        return torch.cat(elements).flatten(3).permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        algorithm = "dense" if self.transforms is None else "fast"
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{self.group.name}, {channels}, {self.kernel_size}, {self.geometry}, {algorithm}"


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def _channels_last(features: Tensor) -> Tensor:
    return features.contiguous(memory_format=torch.channels_last)
