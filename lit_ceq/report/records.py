"""What the page needs of one run folder. A damaged file costs only its own part."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import yaml

from lit_ceq.report.curves import Curve
from lit_ceq.report.skimming import skim_history, skim_results
from lit_ceq.report.status import run_state
from lit_ceq.report.stored import Diagnostics, Weights, read_diagnostics
from lit_ceq.runs.folder import FORMAT, RunFolder
from lit_ceq.runs.identity import settings
from lit_ceq.runs.schema import Config
from lit_ceq.runs.typed_yaml import flatten

METRICS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auroc": "AUROC",
    "calibration_error": "Calibration error",
}
CURVES = {
    "train/loss": "Training loss",
    "val/loss": "Validation loss",
    "val/accuracy": "Validation accuracy (%)",
}
# What reading a file of the wrong shape can raise. UserError is a ValueError.
DAMAGE = (
    *(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError),
    yaml.YAMLError,
)

Shares = dict[str, float]


class Bin(NamedTuple):
    position: int
    n: int
    confidence: float
    accuracy: float


class SplitScores(NamedTuple):
    shares: Shares
    groups: dict[str, dict[str, Shares]]  # by kind, then by name
    bins: list[Bin]
    confusion: Any  # for ``read_matrix``


@dataclass
class Record:
    folder: RunFolder
    name: str
    problems: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # empty if there is nothing to show
    state: str = "damaged"
    data: str | None = None
    step: int = 0
    total_steps: int | None = None
    speed: float | None = None
    best: float | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    parameters: int | None = None
    classes: list[str] = field(default_factory=list)
    subset: bool = False
    selection: dict[str, Any] | None = None
    scores: dict[str, SplitScores] = field(default_factory=dict)
    diagnostics: Diagnostics | None = None

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Note damage to ``path`` among the problems, and go on."""
        try:
            yield
        except DAMAGE as error:
            cause = error.__cause__ or error
            reason = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause)
            reason = getattr(cause, "strerror", None) or " ".join(reason.split())[:200]
            self.problems.append(f"{path.relative_to(self.folder.path)} is damaged: {reason}.")


def read_record(run: RunFolder, name: str) -> Record:
    record = Record(run, name)
    begun = run.record_path.exists() or run.history.path.exists() or run.has_progress()
    with record.reading(run.error_path):
        if error := run.last_error():
            record.problems.append(f"It failed: {error[:500]}")
    if not begun:
        record.problems = record.problems or ["It has not started."]
        return record
    for path, read in (
        (run.config_path, _read_settings),
        (run.record_path, _read_progress),
        (run.history.path, _read_history),
        (run.results_path, _read_results),
        (run.diagnostics_index, _read_diagnostics),
    ):
        if path == run.config_path or path.exists():
            with record.reading(path):
                read(record)
    if record.scores or not run.results_path.exists():
        with record.reading(run.lock_path):
            record.state = run_state(run, {}, bool(record.scores), run.error_path.exists())
    return record


@cache
def _defaults() -> dict[str, Any]:
    return settings(Config())


def _read_settings(record: Record) -> None:
    """Skip OmegaConf, which is a hundred times as slow and refuses a newer release's keys."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    content = yaml.load(record.folder.config_path.read_bytes(), loader)
    if not isinstance(content, dict) or not isinstance(content.get("seed"), int):
        raise ValueError("it is not a run's config")
    record.settings = _defaults() | flatten(content)


def _read_progress(record: Record) -> None:
    facts = record.folder.record()
    record.data, record.total_steps = str(facts["data"]), int(facts["total_steps"])


def _read_history(record: Record) -> None:
    if not (rows := skim_history(record.folder.history)):
        return
    curves = {key: Curve.of((r["step"], r[key]) for r in rows if key in r) for key in CURVES}
    record.curves = {key: curve for key, curve in curves.items() if curve.x}
    record.step = int(rows[-1]["step"])
    record.best = _shares(rows[-1], ["val/best"]).get("val/best")
    speeds = [speed for row in rows for speed in _shares(row, ["images_per_second"]).values()]
    record.speed = median(speeds) if speeds else None


def _read_results(record: Record) -> None:
    results = skim_results(record.folder.results_path)
    if results["format"] > FORMAT:
        raise ValueError(f"format {results['format']} needs a newer lit-ceq")
    scores = {split: _split_scores(scores) for split, scores in results["metrics"].items()}
    record.parameters, record.subset = int(results["parameters"]), bool(results.get("subset"))
    record.classes = [str(name) for name in results.get("classes", [])]
    record.selection, record.scores = results.get("selection"), scores


def _split_scores(scores: Mapping[str, Any]) -> SplitScores:
    groups = {
        kind: {name: _shares(group, METRICS) for name, group in members.items()}
        for kind, members in scores.get("groups", {}).items()
    }
    bins = [
        Bin(
            int(entry["bin"]), int(entry["n"]), float(entry["confidence"]), float(entry["accuracy"])
        )
        for entry in scores.get("calibration", [])
    ]
    return SplitScores(_shares(scores, METRICS), groups, bins, scores.get("confusion"))


def _shares(values: Mapping[str, Any], keys: Any) -> Shares:
    numbers = {key: float(values[key]) for key in keys if values.get(key) is not None}
    return {key: number for key, number in numbers.items() if math.isfinite(number)}


def _read_diagnostics(record: Record) -> None:
    run = record.folder
    diagnostics, weights = read_diagnostics(run)
    with record.reading(run.best_checkpoint):
        if weights.same_as(Weights(run.best_fingerprint(), record.selection)):
            record.diagnostics = diagnostics
        else:
            record.problems.append(
                "Its diagnostics are left out: best.ckpt has changed since. "
                "Run lit-ceq evaluate again."
            )
