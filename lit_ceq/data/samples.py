"""From a table of samples to splits.

A table is indexed by each sample's row in the packed images. Its "label" column holds class
numbers, and its "split" column holds names.
"""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lit_ceq.data.cache import PackedImages
from lit_ceq.data.split import Corpus, Split

LEADING_SPLITS = ("train", "id_val", "val", "val_unseen")


def make_splits(
    images: PackedImages, samples: pd.DataFrame, groups: Sequence[str]
) -> dict[str, Split]:
    """Divide ``samples``, keeping their order. ``groups`` names the columns to score by."""
    parts = dict(list(samples.groupby("split")))
    names = dict.fromkeys([*(name for name in LEADING_SPLITS if name in parts), *parts])
    return {
        name: Split(
            images,
            rows=np.array(parts[name].index, np.int64),
            labels=np.array(parts[name]["label"], np.int64),
            groups={kind: np.array(parts[name][kind].tolist(), str) for kind in groups},
        )
        for name in names
    }


def make_corpus(
    images: PackedImages,
    samples: pd.DataFrame,
    groups: Sequence[str],
    classes: list[str],
    subset: bool = False,
) -> Corpus:
    """Build a corpus whose fingerprint depends on pixels, labels and splits, and on no path."""
    splits, checksums = make_splits(images, samples, groups), images.checksums()
    sizes = {name: len(split) for name, split in splits.items()}
    digest = hashlib.sha256(json.dumps([classes, sizes]).encode())
    for split in splits.values():
        digest.update(checksums[split.rows].tobytes() + split.labels.tobytes())
    return Corpus(classes, splits, digest.hexdigest()[:16], subset)
