"""Scoring a run again, on its own data or on new data."""

from pathlib import Path
from typing import Any

from lit_ceq.data.folder import read_labelled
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
    if (
        path is None
        and config.data.source == "folder"
        and config.data.root != run.config().data.root
    ):
        path = Path(str(config.data.root))  # new data need have no train split
    if path is not None:
        splits, subset = read_labelled(path, model.classes, model.input_size, data.cache_dir), False
    elif config.data.source == "folder" and data.corpus.fingerprint != run.record()["data"]:
        raise UserError(
            f"{config.data.root} has changed since training, so held-out images may have been "
            f"trained on. To score it as new data: lit-ceq evaluate {run.path} {config.data.root}"
        )
    else:
        splits, subset = data.corpus.scored_splits, data.corpus.subset
    logits = split_logits(model, splits, scoring_device(accelerator), config.data.workers)
    metrics = {name: score(values, splits[name]) for name, values in logits}
    return {"format": FORMAT, "classes": model.classes, "subset": subset, "metrics": metrics}
