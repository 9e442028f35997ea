"""The images that diagnostics run on."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from lit_ceq.data.split import Split, to_rgb


def sample(split: Split, count: int = 256) -> tuple[Tensor, Tensor]:
    """Return RGB images and their labels: the same every time, with the classes taking turns."""
    batch = split[draw(split.labels, count)]
    return to_rgb(batch), batch["labels"]


def draw(labels: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Choose positions at random, so that no class gets a second before each has had its first.

    >>> labels = np.array([0] * 98 + [1, 2])
    >>> sorted(labels[draw(labels, 4)].tolist())
    [0, 0, 1, 2]
    """
    order = np.random.default_rng(0).permutation(len(labels))
    turns = pd.Series(order).groupby(labels[order]).cumcount().to_numpy()
    return order[np.argsort(turns, kind="stable")[:count]]
