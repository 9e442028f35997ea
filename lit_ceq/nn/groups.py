"""Groups, as products of factors that each say how they act on images and on features."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lit_ceq.color import check_rgb, shift_color
from lit_ceq.names import PUBLISHED_STEP, ColorSpace, parse_group


@dataclass(frozen=True)
class Factor(ABC):
    """One axis of a group. ``kind`` is its name in a group's name."""

    kind: str
    order: int

    @property
    @abstractmethod
    def period(self) -> int:
        """The length of the shortest cyclic convolution that contains this factor's."""

    @property
    @abstractmethod
    def identity(self) -> int:
        """The index of the element that changes nothing."""

    def taps(self) -> Tensor:
        """Return (tap, output, input): 1 where a weight's tap links two elements, else 0."""
        index = torch.arange(self.order, device="cpu")
        tap = (index[None, :] - index[:, None] + self.identity) % self.period
        return (tap == index[:, None, None]).double()


class Cycle(Factor):
    """Equal steps around a circle. Convolution along it is exactly equivariant."""

    @property
    def period(self) -> int:
        return self.order

    @property
    def identity(self) -> int:
        return 0


class Window(Factor):
    """Steps along a line, centered on zero. Convolution along it pads with zeros."""

    @property
    def period(self) -> int:
        return self.order + self.order // 2

    @property
    def identity(self) -> int:
        return self.order // 2


FACTORS: dict[str, type[Factor]] = {"hue": Cycle, "sat": Window, "lum": Window}


class Group:
    """A product of factors, with the last factor's index running fastest.

    ``step`` is the distance between saturation or luminance elements, measured in ``space``.

    >>> Group("hue4-sat3").order
    12
    """

    def __init__(self, name: str, space: ColorSpace = "hsv", step: float = PUBLISHED_STEP) -> None:
        self.name, self.space, self.step = name.lower(), space, step
        self.factors = tuple(FACTORS[kind](kind, order) for kind, order in parse_group(name))
        self.order = math.prod(factor.order for factor in self.factors)

    @classmethod
    def of(cls, group: "Group | str") -> "Group":
        return group if isinstance(group, Group) else cls(group)

    def __repr__(self) -> str:
        return f"Group({self.name!r})"

    def act(self, images: Tensor, steps: dict[str, Tensor]) -> Tensor:
        """Move images by a number of steps along each named factor. The steps broadcast."""
        sizes = {f.kind: 1 / f.order if isinstance(f, Cycle) else self.step for f in self.factors}
        by = {kind: count * sizes[kind] for kind, count in steps.items()}
        return shift_color(images, by.get("hue"), by.get("sat"), by.get("lum"), self.space)

    def orbit(self, images: Tensor) -> Tensor:
        """Return every element's copy of the images, as (order × batch, 3, height, width)."""
        if not self.factors:
            check_rgb(images)
            return images
        dtype = torch.promote_types(images.dtype, torch.float32)
        steps = {}
        for axis, factor in enumerate(self.factors):
            index = torch.arange(factor.order, dtype=dtype, device=images.device)
            steps[factor.kind] = (index - factor.identity).view(
                -1, *[1] * (len(self.factors) - axis)
            )
        return self.act(images, steps).flatten(0, -4)

    def unfold(self, features: Tensor) -> Tensor:
        """View (order × batch, ...) as (order, batch, ...)."""
        if features.shape[0] % self.order:
            raise ValueError(
                f"{self} expects {self.order} rows per image, but got {features.shape[0]} rows. "
                "Lift the images first, with the same group."
            )
        return features.unflatten(0, (self.order, -1))


def convolution_table(factors: tuple[Factor, ...]) -> Tensor:
    """Return (tap, output, input): how much of each tap links two elements of the product.

    An output that loses taps past a window's edge is divided by the fraction that is left.
    """
    one = torch.ones(1, 1, 1, dtype=torch.float64, device="cpu")
    taps = reduce(torch.kron, [factor.taps() for factor in factors], one)
    return taps * len(taps) / taps.sum((0, 2), keepdim=True)
