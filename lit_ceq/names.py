"""The names of models, groups and augmentations. Free of torch, for quick config checks."""

import math
import re
from typing import Literal, NamedTuple, get_args

from lit_ceq.errors import UserError, unknown

Stem = Literal["standard", "paper"]
ColorSpace = Literal["hsv", "hsl"]
Edges = Literal["clip", "reflect"]
FrameName = Literal["hue", "stain", "gray", "familiar"]
Encoding = Literal["rgb", "linear_rgb", "hsv", "lab"]
Reduction = Literal["max", "mean"]
Head = Literal["invariant", "color"]
ExportFormat = Literal["safetensors", "onnx", "pt2"]

EXPORT_FORMATS: tuple[ExportFormat, ...] = get_args(ExportFormat)
MODELS = ("z2cnn", "resnet18", "resnet34", "resnet50", "mlp")
TIMM = "timm/"
COLOR_KINDS = ("hue", "sat", "lum")
SPATIAL_ORDERS = {"p4": 4, "p4m": 8}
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
    "gamma": 0.7,
    "sharpness": 0.4,
}


class FactorName(NamedTuple):
    kind: str
    order: int


def check_model(name: str, pretrained: bool | str, drop_stages: int, encoding: str) -> None:
    if name not in MODELS and not name.startswith(TIMM):
        raise unknown("model", name, [*MODELS, f"{TIMM}<name>"])
    if encoding not in get_args(Encoding):
        raise unknown("encoding", encoding, get_args(Encoding))
    if pretrained and not name.startswith(TIMM):
        raise UserError(
            f"{name} has no pretrained weights. Use a timm model, such as timm/resnet18, or set "
            "pretrained to false."
        )
    if drop_stages and not name.startswith(TIMM):
        raise UserError(f"drop_stages is for timm models. Set it to 0 for {name}.")
    if pretrained and encoding != "rgb":
        raise UserError(f"Pretrained weights expect the encoding rgb, not {encoding}.")


def parse_group(name: str, edges: Edges = "clip") -> list[FactorName]:
    """Split a group's name into its factors, with the spatial one last.

    >>> parse_group("p4m-sat3")
    [FactorName(kind='sat', order=3), FactorName(kind='p4m', order=8)]
    """
    if name.lower() == "none":
        return []
    factors = [_parse_factor(part, edges) for part in name.lower().split("-")]
    kinds = {"turns" if factor.kind in SPATIAL_ORDERS else factor.kind for factor in factors}
    if len(kinds) < len(factors):
        raise UserError(f"Group {name!r} names a kind of factor twice.")
    if math.prod(factor.order for factor in factors) > MAX_GROUP_ORDER:
        raise UserError(f"Group {name!r} has more than {MAX_GROUP_ORDER} elements, the limit.")
    return sorted(factors, key=lambda factor: factor.kind in SPATIAL_ORDERS)


def _parse_factor(part: str, edges: Edges) -> FactorName:
    if part in SPATIAL_ORDERS:
        return FactorName(part, SPATIAL_ORDERS[part])
    digits = re.search(r"[1-9]\d*", part)
    order = int(digits[0]) if digits else 3
    choices = [f"{kind}{order}" for kind in COLOR_KINDS]
    if part not in choices:
        valid = [f"{kind}{order if kind == 'hue' else order | 1}" for kind in COLOR_KINDS]
        error = unknown("group factor", part, [*valid, *SPATIAL_ORDERS, "none"])
        raise UserError(f"{error} Join factors with '-', as in hue4-sat3.")
    kind = COLOR_KINDS[choices.index(part)]
    if kind != "hue" and edges == "clip" and order % 2 == 0:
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
