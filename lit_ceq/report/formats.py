"""One table of text, as Markdown or LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "±": r"$\pm$",
    "–": "--",
} | {character: "\\" + character for character in "&%$#_{}"}


@dataclass(frozen=True)
class TextTable:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    notes: Sequence[str] = ()

    def plain(self) -> str:
        """Aligned columns for a terminal."""
        lines = ["  ".join(cells).rstrip() for cells in _padded([self.header, *self.rows])]
        return "\n".join(filter(None, [self.title, *lines, *self.notes]))

    def markdown(self) -> str:
        header, *rows = _padded([list(map(_markdown, row)) for row in (self.header, *self.rows)])
        rule = ["-" * len(cell) for cell in header]
        body = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
        parts = [f"**{_markdown(self.title)}**", body, *map(_markdown, self.notes)]
        return "\n\n".join(parts) + "\n"

    def latex(self) -> str:
        header, *rows = (" & ".join(map(_latex, r)) + r" \\" for r in (self.header, *self.rows))
        caption = _latex(" ".join([f"{self.title}.", *self.notes]))
        columns = "l" + "r" * (len(self.header) - 1)
        tabular = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows]
        ending = [r"\hline", r"\end{tabular}", rf"\caption{{{caption}}}", r"\end{table}", ""]
        return "\n".join([r"\begin{table}", r"\centering", *tabular, *ending])


def _padded(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&]|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    return "".join(LATEX.get(character, character) for character in " ".join(text.split()))
