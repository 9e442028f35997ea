"""The commands, from launch to exit."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from benchmarks.measure import Finished, Timing, run, timed
from benchmarks.step import Case, measure
from lit_ceq.data.sampler import TrainingBatches
from lit_ceq.data.sources import create_data
from lit_ceq.report.formats import TextTable
from lit_ceq.runs.config import load_config
from lit_ceq.runs.folder import RunFolder

COUNTS = (1_003, 10_030)
PUBLISHED_STEPS = 5 * math.ceil(54_000 / 128)


def tables(scratch: Path, mnist: Path | None) -> Iterator[TextTable]:
    yield _mnist_table(scratch, mnist)
    columns = [_folder_column(scratch / f"images-{count}", count) for count in COUNTS]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    header = ["Command", *(f"{count:,} images" for count in COUNTS)]
    yield TextTable(header, rows, "The folder preset on 96×96 JPEGs of noise, one run each")


def _lit_ceq(*words: object, expect: int = 0) -> Finished:
    return run([sys.executable, "-m", "lit_ceq", *words], {"WANDB_MODE": "offline"}, expect)


def _mnist_table(scratch: Path, mnist: Path | None) -> TextTable:
    folder, data = RunFolder(scratch / "mnist"), [f"data.root={mnist}"] if mnist else []
    _lit_ceq("prepare", "mnist", *data)
    theirs = measure(Case("baseline", "z2cnn", "hue3", 128, 28, float32=True)).timing.median
    seconds = _lit_ceq("train", "mnist", *data, f"run_dir={folder.path}").seconds
    bare = measure(Case("eager", "z2cnn", "hue3", 128, 28)).timing.median
    rate = median(row["images_per_second"] for row in folder.history.rows())
    five_epochs = theirs * PUBLISHED_STEPS

    def quick(*words: object, expect: int = 0) -> str:
        return str(Timing.of([_lit_ceq(*words, expect=expect).seconds for _ in range(6)]))

    rows = [
        ["train mnist", f"{seconds:.0f} s, {seconds / five_epochs:.2f} of the baseline's 5 epochs"],
        ["Its images per second", f"{rate:,.0f}, {rate * theirs / 128:.1f}× the baseline"],
        ["Its step over a bare loop's", f"{128 / rate / bare - 1:+.0%}"],
        ["--help", quick("--help")],
        ["status", quick("status", folder.path)],
        ["A wrong key", quick("train", "mnist", "sead=1", expect=1)],
    ]
    note = f"The baseline's 5 epochs are {PUBLISHED_STEPS} times its step: {five_epochs:.0f} s."
    return TextTable(["Command", "Result"], rows, "MNIST and start-up", [note])


def _folder_column(scratch: Path, count: int) -> dict[str, str]:
    root, folder, random = scratch / "data", scratch / "run", np.random.default_rng(0)
    for index in range(count):
        path = root / f"class{index % 3}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (96, 96, 3), np.uint8)).save(path)
    data = [f"data.root={root}", f"data.cache_dir={scratch / 'cache'}"]
    commands: dict[str, list[object]] = {
        "prepare": ["prepare", "folder", *data],
        "train, 20 steps": ["train", "folder", *data, "trainer.max_steps=20", f"run_dir={folder}"],
        "evaluate": ["evaluate", folder, root],
        "predict": ["predict", folder, root, "--out", scratch / "predictions.csv"],
    }
    finished = {name: _lit_ceq(*words) for name, words in commands.items()}
    column = {name: f"{f.seconds:.1f} s, {f.megabytes:,.0f} MB" for name, f in finished.items()}

    train = create_data(load_config("folder", data).data).corpus.splits["train"]
    batches = list(TrainingBatches(train.labels, 64, range(100), seed=0))
    seconds = timed(lambda: [train[batch]["images"].shape for batch in batches], 0.5).median
    return column | {"Shuffled batches, one core": f"{6400 / seconds:,.0f} images/s"}
