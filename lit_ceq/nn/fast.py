"""Group convolution through its bilinear form, with a backward pass that saves memory."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ceq.nn.bilinear import bilinear_form
from lit_ceq.nn.groups import Cycle
from lit_ceq.nn.plain import Geometry, gradients
from lit_ceq.nn.transform import Transform


class Transforms:
    """A group's bilinear form, and the transposes that carry gradients back through it."""

    def __init__(self, factors: tuple[Cycle, ...], compiled: bool) -> None:
        self._arguments = (factors, compiled)
        form = bilinear_form(factors)
        self.rank, self.order = form.inputs.shape
        self.inputs, self.weights, self.outputs = (Transform(m, compiled) for m in form)
        self.inputs_back, self.weights_back, self.outputs_back = (
            Transform(m.T, compiled) for m in form
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_transforms, self._arguments


@cache
def shared_transforms(factors: tuple[Cycle, ...], compiled: bool) -> Transforms:
    """Return the one instance for all layers of a group, so that its kernels build once."""
    return Transforms(factors, compiled)


def spread(transform: Transform, folded: Tensor) -> Tensor:
    """Transform (columns × n, channels, height, width) to (rows × n, ...), channels last."""
    _, channels, height, width = folded.shape
    flat = folded.permute(0, 2, 3, 1).reshape(transform.matrix.shape[1], -1)
    return transform(flat).view(-1, height, width, channels).permute(0, 3, 1, 2)


def gather(transform: Transform, parts: Sequence[Tensor]) -> Tensor:
    """The same as ``spread`` for a list of parts, without first joining them."""
    _, channels, height, width = parts[0].shape
    flat = transform([part.permute(0, 2, 3, 1).reshape(-1) for part in parts])
    return flat.view(-1, height, width, channels).permute(0, 3, 1, 2)


class FastGroupConv(torch.autograd.Function):
    """Convolve features with filters that have been through ``Transforms.weights``.

    Autograd would keep the transformed input, which is larger than the input and held beside
    it. Transforming again in the backward pass costs little.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, filters: Tensor, form: Transforms, geometry: Geometry
    ) -> Tensor:
        ctx.save_for_backward(features, filters)
        ctx.form, ctx.geometry = form, geometry
        parts = spread(form.inputs, features).unflatten(0, (form.rank, -1)).unbind()
        pairs = zip(parts, filters.chunk(form.rank), strict=True)
        products = [F.conv2d(part, kernel, None, *geometry) for part, kernel in pairs]
        return gather(form.outputs, products).detach()  # not a view, so it may change in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        features, filters = ctx.saved_tensors
        form = ctx.form
        for_features, for_filters = ctx.needs_input_grad[:2]
        triples = zip(
            spread(form.outputs_back, gradient).chunk(form.rank),
            spread(form.inputs, features).chunk(form.rank),
            filters.chunk(form.rank),
            strict=True,
        )
        results = [gradients(*triple, ctx.geometry, ctx.needs_input_grad) for triple in triples]
        return (
            gather(form.inputs_back, [result[0] for result in results]) if for_features else None,
            torch.cat([result[1] for result in results]) if for_filters else None,
            None,
            None,
        )


class SpreadWeight(torch.autograd.Function):
    """``Transforms.weights``, with its transpose as the gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, form: Transforms) -> Tensor:
        ctx.form = form
        return spread(form.weights, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return spread(ctx.form.weights_back, gradient), None
