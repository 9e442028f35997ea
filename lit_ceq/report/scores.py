"""One model's scores, for a terminal."""

from collections.abc import Mapping
from typing import Any

from lit_ceq.report.formats import TextTable

HEADER = ("split", "n", "accuracy", "balanced", "AUROC", "calibration error")
SHOWN = ("accuracy", "balanced_accuracy", "auroc", "calibration_error")
MAX_LISTED_GROUPS = 8


def scores_table(metrics: Mapping[str, Any], subset: bool = False) -> TextTable:
    """A row per split, and below it its few groups, or the worst of its many."""
    rows = []
    for split, scores in metrics.items():
        rows.append(_row(split, scores))
        for kind, groups in scores.get("groups", {}).items():
            if kind == "slide" or len(groups) > MAX_LISTED_GROUPS:
                worst = scores["worst"][kind]
                rows.append(_row(f"  worst {kind}: {worst['name']}", worst))
            else:
                rows += [_row(f"  {kind} {name}", group) for name, group in groups.items()]
    notes = ["This is a subset of the dataset."] if subset else []
    return TextTable(HEADER, rows, notes=notes)


def _row(name: str, scores: Mapping[str, Any]) -> list[str]:
    shares = (scores.get(key) for key in SHOWN)
    return [name, f"{scores['n']:,}", *("" if x is None else f"{x:.2%}" for x in shares)]
