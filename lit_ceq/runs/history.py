"""``metrics.jsonl``: one row per logged step."""

import json
import os
from pathlib import Path
from typing import Any

from lit_ceq.errors import UserError
from lit_ceq.files import write_text

Row = dict[str, Any]

TAIL_BYTES = 1 << 14


class History:
    def __init__(self, path: Path) -> None:
        self.path = path

    def rows(self) -> list[Row]:
        return self._parse(self._lines(0))

    def last_row(self) -> Row | None:
        """Read only the end of the file, so that a long run costs no more than a short one."""
        return next(iter(self._parse(self._lines(TAIL_BYTES)[-1:])), None)

    def append(self, row: Row) -> None:
        try:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise UserError(f"Could not write {self.path}: {error}") from error

    def sync(self) -> None:
        """Put the rows on disk, so that a checkpoint is never ahead of them."""
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drop the rows after ``step``, which a resumed run writes again."""
        kept = [row for row in self.rows() if row["step"] <= step]
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))

    def _lines(self, tail: int) -> list[bytes]:
        """Return the complete lines: a killed writer may have left half of one."""
        if not self.path.exists():
            return []
        with self.path.open("rb") as file:
            file.seek(max(self.path.stat().st_size - tail, 0) if tail else 0)
            return file.read().split(b"\n")[:-1]

    def _parse(self, lines: list[bytes]) -> list[Row]:
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{self.path} is damaged: {error}") from error
