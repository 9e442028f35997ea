"""Color spaces and shifts, as batched and differentiable functions on (..., 3, height, width)."""

from lit_ceq.color.shifts import (
    check_rgb,
    shift_color,
    shift_hue,
    shift_luminance,
    shift_saturation,
)
from lit_ceq.color.spaces import hsl_to_rgb, hsv_to_rgb, rgb_to_hsl, rgb_to_hsv

__all__ = [
    "check_rgb",
    "hsl_to_rgb",
    "hsv_to_rgb",
    "rgb_to_hsl",
    "rgb_to_hsv",
    "shift_color",
    "shift_hue",
    "shift_luminance",
    "shift_saturation",
]
