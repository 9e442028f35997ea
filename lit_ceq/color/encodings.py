"""The coordinates in which a model's first layer sees color, on (..., 3, height, width)."""

from collections.abc import Callable

import torch
from torch import Tensor

from lit_ceq.color.spaces import rgb_to_hsv

# Linear sRGB to CIE XYZ under D65 (IEC 61966-2-1). Each row sums to the white point's value.
TO_XYZ = ((0.4124, 0.3576, 0.1805), (0.2126, 0.7152, 0.0722), (0.0193, 0.1192, 0.9505))
LAB_KNEE = 6 / 29


def rgb_to_linear(rgb: Tensor) -> Tensor:
    """Undo sRGB's transfer curve, which leaves values in proportion to light."""
    return torch.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)


def rgb_to_lab(rgb: Tensor) -> Tensor:
    """Convert sRGB to CIELAB under D65, with lightness from 0 to 100.

    >>> rgb_to_lab(torch.tensor([1.0, 0.0, 0.0]).view(3, 1, 1)).flatten().round().tolist()
    [53.0, 80.0, 67.0]
    """
    red, green, blue = rgb_to_linear(rgb).split(1, dim=-3)
    xyz = torch.cat([(r * red + g * green + b * blue) / (r + g + b) for r, g, b in TO_XYZ], -3)
    root = xyz.clamp(min=LAB_KNEE**3) ** (1 / 3)
    x, y, z = torch.where(xyz > LAB_KNEE**3, root, xyz / (3 * LAB_KNEE**2) + 4 / 29).split(1, -3)
    return torch.cat([116 * y - 16, 500 * (x - y), 200 * (y - z)], -3)


def _unit_lab(rgb: Tensor) -> Tensor:
    lightness, a, b = (rgb_to_lab(rgb) / 100).split(1, dim=-3)
    return torch.cat([lightness, a + 0.5, b + 0.5], -3)


# All have about RGB's center and spread, so that one normalization serves them.
ENCODINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear_rgb": rgb_to_linear,
    "hsv": rgb_to_hsv,
    "lab": _unit_lab,
}


def encode(rgb: Tensor, encoding: str) -> Tensor:
    return rgb if encoding == "rgb" else ENCODINGS[encoding](rgb)
