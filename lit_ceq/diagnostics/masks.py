"""Object masks, in a folder that mirrors the images' own."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from lit_ceq.data.decoding import ImageFile, Size, decode_images
from lit_ceq.data.listing import list_images
from lit_ceq.errors import UserError


def match_masks(folder: Path, images: Sequence[ImageFile]) -> dict[int, ImageFile]:
    """Give each image's row the mask whose path ends its own, whatever their formats."""
    rows: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
    for row, image in enumerate(images):
        parts = _parts(image.path.as_posix())
        for start in range(len(parts)):
            rows[parts[start:]].append(row)
    matched: dict[int, ImageFile] = {}
    for mask in list_images(folder):
        found = rows.get(_parts(mask.name), [])
        if len({images[row].path for row in found}) > 1:
            raise UserError(
                f"The mask {mask.path} fits both {images[found[0]].name} and "
                f"{images[found[-1]].name}. Arrange the masks in the same folders as the images."
            )
        for row in found:
            if (first := matched.setdefault(row, mask)) != mask:
                raise UserError(f"{images[row].name} has two masks: {first.name} and {mask.name}.")
    return matched


def read_masks(files: Sequence[ImageFile], size: Size) -> Tensor:
    """Return (batch, height, width), true where a mask is light. Its levels may be 0 and 1."""
    levels = torch.from_numpy(np.stack(list(decode_images(files, size)))).amax(3)
    masks = levels > levels.amax((1, 2), keepdim=True) // 2
    if (masks == masks[:, :1, :1]).all():
        raise UserError(
            f"The masks, such as {files[0].path}, show no outline. "
            "Save them with 8 bits and no transparency, as a light object on black."
        )
    return masks


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(normalize("NFC", name).casefold()).with_suffix("").parts
