"""Choosing validation samples where the data names none."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def hold_out(
    labels: pd.Series, keys: pd.DataFrame, fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Mark about ``fraction`` of each class. Rows that share any key stay on one side.

    Every class keeps rows for training, so a class that cannot be divided is not held out.
    """
    rows = pd.DataFrame({"label": labels.to_numpy(), "unit": _units(keys)})
    units_per_class = rows.groupby("label")["unit"].transform("nunique")
    # A unit with several classes is drawn with its rarest, which could most easily be missed.
    by_rarity = rows.assign(rarity=units_per_class).sort_values(["rarity", "label"])
    units = by_rarity.groupby("unit")["label"].agg(["first", "size"])

    random, chosen = np.random.default_rng(seed), []
    for _, sizes in units.groupby("first")["size"]:
        sizes = sizes.iloc[random.permutation(len(sizes))]
        nearest = np.abs(sizes.cumsum() - fraction * sizes.sum()).argmin() + 1
        chosen += sizes.index[: min(nearest, len(sizes) - 1)].tolist()

    held = rows["unit"].isin(chosen)
    for _, members in rows.groupby("label")["unit"]:
        if held[members.index].all():
            held &= rows["unit"] != members.iloc[0]
    return held.to_numpy()


def _units(keys: pd.DataFrame) -> NDArray[np.int64]:
    """Number the sets of rows that are linked, directly or not, by a value in some column."""
    units = pd.Series(np.arange(len(keys)), keys.index)
    while True:
        before = units
        for column in keys:
            units = units.groupby(keys[column]).transform("min")
        if units.equals(before):
            return units.to_numpy()
