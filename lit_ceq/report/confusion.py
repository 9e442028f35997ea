"""An experiment's confusion matrices, summed over its seeds."""

import io
from dataclasses import dataclass

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lit_ceq.report.experiments import Experiment
from lit_ceq.report.skimming import read_matrix

MAX_MAP_SIDE = 250
LISTED_MISTAKES = 8


@dataclass
class Confusion:
    split: str
    classes: list[str]
    counts: NDArray[np.int64]
    seeds: int = 0

    def shares(self) -> NDArray[np.float64]:
        return self.counts / np.maximum(self.counts.sum(1, keepdims=True), 1)

    def rows(self) -> list[tuple[str, list[tuple[int, int]]]]:
        """Return each true class, with each count and its share of the row in tenths."""
        tenths = np.ceil(10 * self.shares()).astype(int).tolist()
        cells = (
            list(zip(*row, strict=True)) for row in zip(self.counts.tolist(), tenths, strict=True)
        )
        return list(zip(self.classes, cells, strict=True))

    def mistakes(self) -> list[tuple[str, str, int]]:
        """Return the most frequent pairs of a true class and a wrong answer."""
        true, answer = self.counts.nonzero()
        true, answer = true[true != answer], answer[true != answer]
        counts = self.counts[true, answer]
        return [
            (self.classes[true[k]], self.classes[answer[k]], int(counts[k]))
            for k in np.argsort(-counts, kind="stable")[:LISTED_MISTAKES]
        ]

    def heat_map(self) -> bytes:
        """Return a PNG. Where a pixel covers several classes, it shows their largest share."""
        starts = np.arange(0, len(self.classes), -(-len(self.classes) // MAX_MAP_SIDE))
        shares = np.maximum.reduceat(np.maximum.reduceat(self.shares(), starts), starts, axis=1)
        buffer = io.BytesIO()
        pixels = matplotlib.colormaps["Blues"](np.sqrt(shares), bytes=True)
        Image.fromarray(pixels).save(buffer, "PNG")
        return buffer.getvalue()


def cell_count(experiment: Experiment) -> int:
    return sum(len(run.classes) ** 2 * len(run.scores) for run in experiment.runs)


def read_confusions(experiment: Experiment) -> list[Confusion]:
    totals: dict[tuple[str, ...], Confusion] = {}
    for run in experiment.runs:
        with run.reading(run.folder.results_path):
            for split, scores in run.scores.items():
                if scores.confusion is None:
                    continue
                counts = np.array(read_matrix(run.folder.results_path, scores.confusion), np.int64)
                classes = run.classes or [str(index) for index in range(len(counts))]
                if counts.shape != (len(classes), len(classes)):
                    raise ValueError(f"the confusion matrix of {split} does not fit the classes")
                empty = Confusion(split, classes, np.zeros_like(counts))
                total = totals.setdefault((split, *classes), empty)
                total.counts += counts
                total.seeds += 1
    return list(totals.values())
