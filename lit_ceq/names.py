"""The names of models and groups. Free of torch, so that configs are checked at once."""

import math
import re
from typing import Literal, NamedTuple

from lit_ceq.errors import UserError, unknown

ModelName = Literal["z2cnn", "resnet18", "resnet34", "resnet50"]
Stem = Literal["standard", "paper"]
ColorSpace = Literal["hsv", "hsl"]

FACTOR_KINDS = ("hue", "sat", "lum")
MAX_GROUP_ORDER = 256
PUBLISHED_STEP = 25 / 255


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
        error = unknown("group factor", part, [*choices, "none"])
        raise UserError(f"{error} Join factors with '-', as in hue4-sat3.")
    kind = FACTOR_KINDS[choices.index(part)]
    if kind != "hue" and order % 2 == 0:
        raise UserError(
            f"{part!r} has no middle step for the unshifted image. Use an odd count, "
            f"such as {kind}{order + 1}."
        )
    return FactorName(kind, order)
