"""What a preview shows: a seeded choice of classes, domains and pixels, of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ceq.color.spaces import to_cylinder
from lit_ceq.data.split import Corpus, Split, to_rgb
from lit_ceq.names import ColorSpace

MAX_CLASSES = 12
MAX_DOMAINS = 6
DOMAIN_KINDS = ("domain", "hospital")
THUMBNAIL_SIDE = 96
PIXELS_PER_READ = 1_000_000
HISTOGRAM_PIXELS = 4_000_000
HISTOGRAM_IMAGES = (16, 20_000)
HISTOGRAM_SIDE = 256
HUE_BINS, LEVEL_BINS = 72, 32
# Below eight levels of chroma, hue is mostly rounding and JPEG noise.
FAINTEST_CHROMA = 7.5 / 255


@dataclass(frozen=True)
class Histograms:
    """Shares of pixels per bin. Hue counts only the ``colored`` share, since gray has no hue."""

    hue: Tensor
    saturation: Tensor
    luminance: Tensor
    colored: float
    images: int


class Samples:
    """A corpus in seeded random order. Where the data names no domains, its splits stand in.

    ``table`` has each sample's split, position, label and domain. ``classes`` and ``domains``
    are those that fit into a picture, and ``left_out`` says what does not.
    """

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self.corpus, train = corpus, corpus.splits["train"]
        self.kind = next((kind for kind in DOMAIN_KINDS if kind in train.groups), "split")
        random = np.random.default_rng(seed)
        parts = [self._describe(name, split) for name, split in corpus.splits.items()]
        self.table = pd.concat(parts, ignore_index=True).sample(frac=1, random_state=random)
        self.classes = sorted(random.permutation(len(corpus.classes))[:MAX_CLASSES].tolist())
        self.domains = self._choose_domains()
        self.size = train.images.shape[1:3]

    @property
    def left_out(self) -> list[str]:
        notes = []
        if (count := len(self.corpus.classes)) > MAX_CLASSES:
            notes.append(f"Showing {MAX_CLASSES} of {count:,} classes. Another seed shows others.")
        if (count := self.table["domain"].nunique()) > MAX_DOMAINS:
            notes.append(
                f"Showing {MAX_DOMAINS} of {count:,} {self.kind}s: the largest of those in "
                "training, and of the others."
            )
        return notes

    def of(self, domain: str) -> pd.DataFrame:
        return self.table[self.table["domain"] == domain]

    def splits_of(self, domain: str) -> list[str]:
        present = set(self.of(domain)["split"].unique())
        return [name for name in self.corpus.splits if name in present]

    def thumbnails(self, rows: pd.DataFrame) -> Tensor:
        """Return the rows' images, split by split, at most ``THUMBNAIL_SIDE`` a side."""
        scale = min(THUMBNAIL_SIDE / max(self.size), 1)
        size = [max(round(side * scale), 1) for side in self.size]
        parts = [F.interpolate(part, size, mode="area") for part in self._read(rows)]
        return torch.cat([torch.empty(0, 3, *size), *parts])

    def histograms(self, domain: str, space: ColorSpace) -> Histograms:
        count = int(np.clip(HISTOGRAM_PIXELS // np.prod(self.size), *HISTOGRAM_IMAGES))
        rows = self.of(domain).head(count)
        # Skipping pixels keeps their colors, which averaging would wash out.
        stride = -(-max(self.size) // HISTOGRAM_SIDE)
        images = torch.cat([part[..., ::stride, ::stride].clone() for part in self._read(rows)])
        hue, saturation, luminance = to_cylinder(images, space)
        colored = images.amax(1, keepdim=True) - images.amin(1, keepdim=True) > FAINTEST_CHROMA
        return Histograms(
            _shares(hue[colored], HUE_BINS),
            _shares(saturation, LEVEL_BINS),
            _shares(luminance, LEVEL_BINS),
            colored=float(colored.float().mean()),
            images=len(rows),
        )

    def _read(self, rows: pd.DataFrame) -> Iterator[Tensor]:
        at_once = max(PIXELS_PER_READ // int(np.prod(self.size)), 1)
        for name, part in rows.groupby("split"):
            split, positions = self.corpus.splits[name], np.array(part["position"], np.int64)
            for start in range(0, len(positions), at_once):
                yield to_rgb(split[positions[start : start + at_once]])

    def _describe(self, name: str, split: Split) -> pd.DataFrame:
        domains = split.groups.get(self.kind, name)
        positions = np.arange(len(split))
        return pd.DataFrame(
            {"split": name, "position": positions, "label": split.labels, "domain": domains}
        )

    def _choose_domains(self) -> list[str]:
        unseen = self.table["split"] != "train"
        domains = unseen.groupby(self.table["domain"]).agg(unseen="all", images="size")
        if self.kind == "split":
            domains = domains.reindex(list(self.corpus.splits)).dropna()
        # Taking turns keeps unseen domains in the picture, however many are trained on.
        turn = domains.groupby("unseen")["images"].rank(method="first", ascending=False)
        chosen = domains[domains.index.isin(turn.nsmallest(MAX_DOMAINS).index)]
        return chosen.sort_values("unseen", kind="stable").index.tolist()


def _shares(values: Tensor, bins: int) -> Tensor:
    return values.clamp(0, 1).histc(bins, 0, 1) / max(values.numel(), 1)
