"""CSV whose text stays text in a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from lit_ceq.files import replacing

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_text(cell: object) -> object:
    """Mark text that a spreadsheet would run as a formula.

    >>> as_text("=1+1.png"), as_text(-1.5)
    ("'=1+1.png", -1.5)
    """
    is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Stream the rows. The file appears only once all of them are written."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="", write_through=True)
        try:
            csv.writer(text).writerows(map(as_text, row) for row in rows)
        finally:
            text.detach()
