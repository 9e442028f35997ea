"""Scoring a run again, on its own data or on new data."""

from pathlib import Path
from typing import Any

from lit_ceq.data.folder import read_labelled
from lit_ceq.data.module import ImageDataModule
from lit_ceq.data.sources import create_data
from lit_ceq.errors import UserError
from lit_ceq.models import load
from lit_ceq.runs.folder import FORMAT, RunFolder
from lit_ceq.runs.schema import Config
from lit_ceq.training.evaluation import split_logits
from lit_ceq.training.metrics import score
from lit_ceq.training.predictor import scoring_device


def rescore(run: RunFolder, config: Config, path: Path | None, accelerator: str) -> dict[str, Any]:
    """Score the labelled images at ``path``, or else the splits of ``config``'s data."""
    model, data = load(run.path), create_data(config.data, config.seed)
    assert model.input_size is not None
    if path is None and config.data.source == "folder" and not _is_training_data(run, data):
        if config.data.root == run.config().data.root:
            raise UserError(
                f"{config.data.root} is gone or has changed since training, so its held-out "
                "images are not known. Give the new place as data.root=FOLDER, or score a folder "
                f"as new data: lit-ceq evaluate {run.path} FOLDER"
            )
        path = Path(str(config.data.root))
    if path is None:
        splits, subset = data.corpus.scored_splits, data.corpus.subset
    else:
        splits, subset = read_labelled(path, model.classes, model.input_size, data.cache_dir), False
    logits = split_logits(model, splits, scoring_device(accelerator))
    metrics = {name: score(values, splits[name]) for name, values in logits}
    return {"format": FORMAT, "classes": model.classes, "subset": subset, "metrics": metrics}


def _is_training_data(run: RunFolder, data: ImageDataModule) -> bool:
    try:
        return data.corpus.fingerprint == run.record()["data"]
    except UserError:  # such as new data that has no train split
        return False
