"""What every data source produces: named splits of uint8 images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NotRequired, Protocol, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_ceq.color import shift_hue


class ImageStore(Protocol):
    """uint8 images of one size, as (count, height, width, channels). An array will do."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: NDArray[np.int64], /) -> NDArray[np.uint8]: ...


class Batch(TypedDict):
    images: Tensor  # uint8, (batch, height, width, channels)
    labels: Tensor
    positions: Tensor  # of the samples within their split
    tints: NotRequired[Tensor]  # (batch, 3), the colors of gray images
    hue_shifts: NotRequired[Tensor]  # (batch,), in turns


@dataclass(frozen=True)
class Split:
    """Some rows of an image store. Every array has one entry per sample.

    ``groups`` maps a kind, such as "hospital", to each sample's group. Each group is also
    scored alone. Indexing with an array of positions gives a whole batch.
    """

    images: ImageStore
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    groups: Mapping[str, NDArray[np.str_]] = field(default_factory=dict)
    tints: NDArray[np.float32] | None = None
    hue_shifts: NDArray[np.float32] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, positions: NDArray[np.int64]) -> Batch:
        batch = Batch(
            images=torch.from_numpy(self.images[self.rows[positions]]),
            labels=torch.from_numpy(self.labels[positions]),
            positions=torch.from_numpy(positions),
        )
        if self.tints is not None:
            batch["tints"] = torch.from_numpy(self.tints[positions])
        if self.hue_shifts is not None:
            batch["hue_shifts"] = torch.from_numpy(self.hue_shifts[positions])
        return batch


@dataclass(frozen=True)
class Corpus:
    """A dataset's splits. Training reads "train" and selects on "val"; all but "train" are scored.

    ``fingerprint`` identifies the samples wherever they are stored, so that a run can tell
    moved data from changed data. ``subset`` marks a part of a published dataset.
    """

    classes: list[str]
    splits: dict[str, Split]
    fingerprint: str
    subset: bool = False

    @property
    def scored_splits(self) -> dict[str, Split]:
        return {name: split for name, split in self.splits.items() if name != "train"}


def pixels_to_rgb(pixels: Tensor) -> Tensor:
    """Turn uint8 (batch, height, width, channels) into [0, 1] (batch, channels, height, width)."""
    return (pixels / 255).permute(0, 3, 1, 2)


def to_rgb(batch: Batch) -> Tensor:
    """Return the batch as float32 RGB in [0, 1], (batch, 3, height, width)."""
    images = pixels_to_rgb(batch["images"])
    if "tints" in batch:
        images = images * batch["tints"][:, :, None, None]
    return shift_hue(images, batch["hue_shifts"]) if "hue_shifts" in batch else images
