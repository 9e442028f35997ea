"""A plan: some runs, and the table that compares them."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lit_ceq.files import read_json, write_json
from lit_ceq.runs.folder import RunFolder
from lit_ceq.runs.schema import Config

Figure = tuple[float, float | None]  # mean and deviation, in percent


@dataclass
class PublishedRow:
    label: str
    figures: dict[str, Figure]
    parameters: int


@dataclass
class TableSpec:
    """All that a later job needs to write the table.

    ``rows`` maps labels to run folders, relative to the spec's own. ``columns`` maps splits to
    headings; left empty, it takes every split.
    """

    name: str
    title: str
    metric: str = "accuracy"
    rows: dict[str, list[str]] = field(default_factory=dict)
    columns: dict[str, str] = field(default_factory=dict)
    published: list[PublishedRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "TableSpec":
        content = read_json(path)
        published = [PublishedRow(**row) for row in content.pop("published")]
        return cls(**content, published=published)


@dataclass
class Plan:
    folder: Path
    table: TableSpec
    configs: list[Config] = field(default_factory=list)

    def add(self, label: str, config: Config) -> None:
        self.configs.append(config)
        relative = os.path.relpath(RunFolder.of(config).path, self.folder)
        self.table.rows.setdefault(label, []).append(relative)

    def unfinished(self) -> list[Config]:
        return [config for config in self.configs if not RunFolder.of(config).is_finished(config)]

    @property
    def spec_path(self) -> Path:
        return self.folder / f"{self.table.name}.json"

    def save_spec(self) -> None:
        write_json(self.spec_path, asdict(self.table))
