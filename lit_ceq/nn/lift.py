"""The way onto a group, and the way back off it."""

from typing import Literal

from torch import Tensor, nn

from lit_ceq.errors import unknown
from lit_ceq.nn.groups import Group


class Lift(nn.Module):
    """Make one color-shifted copy of each image per group element.

    Takes RGB in [0, 1] as (batch, 3, height, width) and returns (order × batch, 3, height,
    width). Normalize after this layer, never before it.

    >>> import torch
    >>> Lift("hue3")(torch.rand(2, 3, 8, 8)).shape
    torch.Size([6, 3, 8, 8])
    """

    def __init__(self, group: Group | str) -> None:
        super().__init__()
        self.group = Group.of(group)

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            raise ValueError(f"Expected (batch, 3, height, width), got {tuple(images.shape)}.")
        return self.group.orbit(images)

    def extra_repr(self) -> str:
        return self.group.name


class GroupPool(nn.Module):
    """Reduce (order × batch, ...) to (batch, ...), which makes equivariant features invariant."""

    def __init__(self, group: Group | str, reduction: Literal["max", "mean"] = "max") -> None:
        super().__init__()
        if reduction not in ("max", "mean"):
            raise unknown("reduction", reduction, ["max", "mean"])
        self.group, self.reduction = Group.of(group), reduction

    def forward(self, features: Tensor) -> Tensor:
        copies = self.group.unfold(features)
        return copies.amax(0) if self.reduction == "max" else copies.mean(0)

    def extra_repr(self) -> str:
        return f"{self.group.name}, {self.reduction}"
