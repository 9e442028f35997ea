"""Small image files whose pixels a test can predict."""

import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from lit_ceq.data.split import Split


def pixels_of(name: str, size: tuple[int, int] = (6, 6)) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (*size, 3), np.uint8)


def write_images(root: Path, names: Iterable[str], size: tuple[int, int] = (6, 6)) -> Path:
    """Write ``pixels_of(name)`` under each name, and return ``root``."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels_of(name, size)).save(root / name)
    return root


def all_pixels(split: Split) -> np.ndarray:
    return split[np.arange(len(split))]["images"].numpy()
