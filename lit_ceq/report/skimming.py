"""Reading little of a run's large files, so that a report's time does not grow with them."""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lit_ceq.report.curves import MAX_POINTS
from lit_ceq.runs.history import History, Row

Content = bytes | mmap.mmap

MATRIX_KEY = b'"confusion": '


def skim_history(history: History) -> list[Row]:
    """Return evenly spaced rows, evenly spaced validations, and the last row."""
    with _mapped(history.path) as content:
        lines = {*_spaced_lines(content, b""), *_spaced_lines(content, b'"val/accuracy"')}
    rows = [json.loads(line) for line in lines if line.strip()]
    if last := history.last_row():
        rows.append(last)
    return [row for _, row in sorted({row["step"]: row for row in rows}.items())]


def skim_results(path: Path) -> dict[str, Any]:
    """Parse results.json, with each confusion matrix left as its place, for ``read_matrix``.

    With 1,000 classes, the matrices are tens of megabytes and the rest is a few kilobytes.
    """
    kept, position = [], 0
    with _mapped(path) as content:
        while (key := content.find(MATRIX_KEY + b"[", position)) >= 0:
            start = key + len(MATRIX_KEY)
            # A matrix holds no text, so its end is the last bracket before the next key.
            next_key = content.find(b'"', start)
            end = content.rfind(b"]", start, next_key if next_key >= 0 else len(content)) + 1
            if not end:
                raise ValueError("it ends inside a confusion matrix")
            kept += [content[position:start], b'{"start": %d, "end": %d}' % (start, end)]
            position = end
        return json.loads(b"".join([*kept, content[position:]]))


def read_matrix(path: Path, place: Any) -> Any:
    if isinstance(place, list):  # another tool has changed the file's spacing
        return place
    with _mapped(path) as content:
        return json.loads(content[place["start"] : place["end"]])


def _spaced_lines(content: Content, marker: bytes) -> Iterator[bytes]:
    """Yield complete lines that hold ``marker``."""
    position, stride = 0, len(content) // MAX_POINTS
    while (hit := content.find(marker, position)) >= 0 and (end := content.find(b"\n", hit)) >= 0:
        yield content[content.rfind(b"\n", 0, hit) + 1 : end]
        position = max(end + 1, hit + stride)


@contextmanager
def _mapped(path: Path) -> Iterator[Content]:
    if not path.stat().st_size:  # which cannot be mapped
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content
