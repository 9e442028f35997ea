"""The names of models, groups and augmentations. Free of torch, for quick config checks."""

import math
import re
from typing import Literal, NamedTuple

from lit_ceq.errors import UserError, unknown

ModelName = Literal["z2cnn", "resnet18", "resnet34", "resnet50"]
Stem = Literal["standard", "paper"]
ColorSpace = Literal["hsv", "hsl"]

FACTOR_KINDS = ("hue", "sat", "lum")
MAX_GROUP_ORDER = 128
PUBLISHED_STEP = 25 / 255

# Each augmentation's default strength. docs/configuration.md says what it means.
AUGMENTATIONS = {
    "crop": 0.125,
    "hflip": 0.5,
    "vflip": 0.5,
    "rot90": 1.0,
    "color_jitter": 0.4,
    "grayscale": 0.2,
    "stain_jitter": 0.3,
}


class FactorName(NamedTuple):
    kind: str
    order: int


def parse_group(name: str) -> list[FactorName]:
    """Split a group's name into its factors.

    >>> parse_group("hue4-sat3")
    [FactorName(kind='hue', order=4), FactorName(kind='sat', order=3)]
    """
    if name.lower() == "none":
        return []
    factors = [_parse_factor(part) for part in name.lower().split("-")]
    if len({factor.kind for factor in factors}) < len(factors):
        raise UserError(f"Group {name!r} names a kind of factor twice.")
    if math.prod(factor.order for factor in factors) > MAX_GROUP_ORDER:
        raise UserError(f"Group {name!r} has more than {MAX_GROUP_ORDER} elements, the limit.")
    return factors


def _parse_factor(part: str) -> FactorName:
    digits = re.search(r"[1-9]\d*", part)
    order = int(digits[0]) if digits else 3
    choices = [f"{kind}{order}" for kind in FACTOR_KINDS]
    if part not in choices:
        valid = [f"{kind}{order if kind == 'hue' else order | 1}" for kind in FACTOR_KINDS]
        error = unknown("group factor", part, [*valid, "none"])
        raise UserError(f"{error} Join factors with '-', as in hue4-sat3.")
    kind = FACTOR_KINDS[choices.index(part)]
    if kind != "hue" and order % 2 == 0:
        raise UserError(
            f"{part!r} has no middle step for the unshifted image. Use an odd count, "
            f"such as {kind}{order + 1}."
        )
    return FactorName(kind, order)


def parse_augmentation(entry: str) -> tuple[str, float]:
    """Split ``name`` or ``name:strength``.

    >>> parse_augmentation("crop"), parse_augmentation("stain_jitter:0.1")
    (('crop', 0.125), ('stain_jitter', 0.1))
    """
    name, _, strength = (part.strip() for part in entry.partition(":"))
    if name not in AUGMENTATIONS:
        raise unknown("augmentation", name, AUGMENTATIONS)
    if strength and not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", strength):
        raise UserError(f"The strength in {entry!r} must be a number from 0 to 1.")
    return name, float(strength) if strength else AUGMENTATIONS[name]
