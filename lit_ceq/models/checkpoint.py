"""Reading checkpoints, without Lightning."""

import os
import zipfile
from pathlib import Path
from typing import Any

import torch

from lit_ceq.errors import UserError
from lit_ceq.models.classifier import Classifier, create_model

FORMAT = 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, after verifying it. Nothing in the file is executed."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums
            if broken := archive.testzip():
                raise ValueError(f"bad checksum of {broken}")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise UserError(f"{path} is damaged, or is no checkpoint ({error}).") from error
    version = checkpoint.get("format") if isinstance(checkpoint, dict) else None
    if version is None:
        raise UserError(f"{path} was not written by lit-ceq.")
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, which needs a newer lit-ceq.")
    return checkpoint


def load(path: str | os.PathLike[str]) -> Classifier:
    """Return a run folder's best model, or a checkpoint's model, on the CPU in eval mode."""
    path = Path(path).expanduser()
    if path.is_dir():
        folder, path = path, path / "checkpoints" / "best.ckpt"
        if not path.exists():
            raise UserError(
                f"{folder} has no checkpoints/best.ckpt: it is no run folder, or the run has "
                "not reached its first validation."
            )
    checkpoint = read_checkpoint(path)
    with torch.random.fork_rng(devices=[]):
        model = create_model(**checkpoint["model"])
    weights = checkpoint["state_dict"]
    model.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})
    return model.eval()
