"""The tables of Yang, O'Mahony and Allen-Blanchette (ICLR 2025), and the runs that redo them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from lit_ceq.errors import UserError
from lit_ceq.runs.identity import is_free
from lit_ceq.runs.plan import Plan, PublishedRow, TableSpec
from lit_ceq.runs.sweep import grid, place

TableName = Literal["table1", "table2"]

SEEDS = "seed=1999,2000,2001"
# Each row's label, preset and group.
ROWS = {
    "table1": [
        ("Z2CNN, published recipe", "mnist-paper", "none"),
        ("Hue-3, published recipe", "mnist-paper", "hue3"),
        ("Z2CNN, mnist preset", "mnist", "none"),
        ("Hue-3, mnist preset", "mnist", "hue3"),
    ],
    "table2": [
        ("ResNet-50, published recipe", "camelyon17", "none"),
        ("Sat-3, published recipe", "camelyon17", "sat3"),
    ],
}


def plan_table(name: TableName, out: Path, words: Sequence[str]) -> Plan:
    """``words`` apply to every run. Those that alter the recipe are noted under the table."""
    keys = [word.partition("=")[0] for word in words]
    if fixed := {"run_dir", "model.group"}.intersection(keys):
        raise UserError(f"The table sets {' and '.join(sorted(fixed))} for each of its runs.")
    plan = Plan(out.expanduser().absolute(), _spec(name))
    for label, preset, group in ROWS[name]:
        for swept, config in grid(preset, [SEEDS, f"model.group={group}", *words]):
            place(config, swept, plan.folder / preset)
            plan.add(" ".join([label, *swept]), config)
    changes = [
        word
        for key, word in zip(keys, words, strict=True)
        if key in ("trainer.max_steps", "trainer.epochs") or not (is_free(key) or key == "seed")
    ]
    if changes:
        plan.table.notes.append(f"Changed from the recipe: {' '.join(changes)}")
    return plan


def _spec(name: TableName) -> TableSpec:
    if name == "table1":
        plain = {"test_a": (98.46, 0.10), "test_b": (42.62, 22.06)}
        hue3 = {"test_a": (98.21, 0.25), "test_b": (98.19, 0.29)}
        return TableSpec(
            name,
            "Table 1: Hue-shift MNIST",
            columns={"test_a": "A/A", "test_b": "A/B"},
            published=[
                PublishedRow("Z2CNN, paper", dict(plain), 22_130),
                PublishedRow("Hue-3, paper", dict(hue3), 22_658),
            ],
        )
    return TableSpec(
        name,
        "Table 2: Camelyon17",
        columns={"id_val": "Training hospitals", "val": "Val hospital", "test": "Test hospital"},
        published=[
            PublishedRow("ResNet-50, paper", {"test": (71.09, 7.58)}, 23_504_450),
            PublishedRow("Sat-3, paper", {"test": (83.92, 2.68)}, 23_288_117),
        ],
    )
