"""Ordinary convolution, with a way around PyTorch's slowest CPU gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Geometry(NamedTuple):
    """The arguments of ``conv2d`` that follow the bias."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int


def convolve(features: Tensor, filters: Tensor, geometry: Geometry) -> Tensor:
    if filters.requires_grad and _stock_gradient_is_slow(filters, geometry):
        return _Convolution.apply(features, filters, geometry)
    return F.conv2d(features, filters, None, *geometry)


def gradients(
    gradient: Tensor, features: Tensor, filters: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Return a convolution's gradients for its features and its filters, each only if wanted."""
    stride, padding, dilation, groups = geometry
    by_hand = wanted[1] and _stock_gradient_is_slow(filters, geometry)
    mask = [wanted[0], wanted[1] and not by_hand, False]
    for_features, for_filters, _ = torch.ops.aten.convolution_backward(
        gradient, features, filters, None, stride, padding, dilation, False, [0, 0], groups, mask
    )
    if by_hand:
        # Each map, convolved with its own gradient as the filter.
        maps = features.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2)
        kernels = gradient.flatten(0, 1)[:, None]
        each = F.conv2d(maps, kernels, padding=padding, groups=len(kernels))
        for_filters = each.reshape(-1, *filters.shape).sum(0)
    return for_features, for_filters


def is_wide_depthwise(filters: Tensor, groups: int) -> bool:
    return filters.shape[:2] == (groups, 1) and min(filters.shape[2:]) > 3


def _stock_gradient_is_slow(filters: Tensor, geometry: Geometry) -> bool:
    """It takes five to ten times as long there, which is half of a ConvNeXt's step."""
    return (
        is_wide_depthwise(filters, geometry.groups)
        and geometry.stride == geometry.dilation == (1, 1)
        and filters.dtype == torch.bfloat16
        and filters.device.type == "cpu"
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, filters: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(features, filters)
        ctx.geometry = geometry
        return F.conv2d(features, filters, None, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, filters = ctx.saved_tensors
        return *gradients(gradient, features, filters, ctx.geometry, ctx.needs_input_grad), None
