"""Reading checkpoints and exported weights, without Lightning."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from lit_ceq.errors import UserError
from lit_ceq.models.classifier import Classifier, create_model

FORMAT = 1
EXPORTED_WEIGHTS = "model.safetensors"
METADATA_KEY = "lit_ceq"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint or an export onto the CPU. Nothing in the file is executed."""
    try:
        checkpoint = _read_export(path) if path.suffix == ".safetensors" else _read_zip(path)
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise UserError(f"{path} is damaged, or is no checkpoint ({error}).") from error
    version = checkpoint.get("format") if isinstance(checkpoint, dict) else None
    if version is None:
        raise UserError(f"{path} was not written by lit-ceq.")
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, which needs a newer lit-ceq.")
    return checkpoint


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums
        if broken := archive.testzip():
            raise ValueError(f"bad checksum of {broken}")
    return torch.load(path, map_location="cpu", weights_only=True)


def _read_export(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        description = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
        return description | {"state_dict": {key: file.get_tensor(key) for key in file.keys()}}  # noqa: SIM118


def load(path: str | os.PathLike[str]) -> Classifier:
    """Return a run folder's best model, an export's or a checkpoint's, on the CPU in eval mode."""
    path = Path(path).expanduser()
    if path.is_dir():
        files = (path / "checkpoints" / "best.ckpt", path / EXPORTED_WEIGHTS)
        if not (found := [file for file in files if file.exists()]):
            raise UserError(
                f"{path} has no checkpoints/best.ckpt and no {EXPORTED_WEIGHTS}: it is no run "
                "folder or export, or the run has not reached its first validation."
            )
        path = found[0]
    checkpoint = read_checkpoint(path)
    with torch.random.fork_rng(devices=[]):
        model = create_model(**checkpoint["model"])
    weights = checkpoint["state_dict"]
    model.load_state_dict({key.removeprefix("model."): value for key, value in weights.items()})
    return model.eval()
