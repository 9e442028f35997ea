"""Which settings make an experiment what it is, and which may change while it runs."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lit_ceq.runs.schema import OWN_DATA, Config
from lit_ceq.runs.typed_yaml import flatten

PATH_KEYS = ("run_dir", "data.root", "data.cache_dir")
LENGTH_KEYS = ("trainer.epochs", "trainer.max_steps")
FREE_KEYS = (
    *PATH_KEYS,
    *LENGTH_KEYS,
    "name",
    "data.workers",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.accumulate",
    "trainer.compile",
    "trainer.log_every_n_steps",
    "trainer.checkpoint_every_seconds",
)


def settings(config: Config) -> dict[str, Any]:
    """Return every key's value. A weights file goes by its name: it may move, and stay private."""
    values = flatten(asdict(config))
    if isinstance(config.model.pretrained, str):
        values["model.pretrained"] = Path(config.model.pretrained).name
    return values


def is_free(key: str) -> bool:
    return key in FREE_KEYS or key.startswith("wandb.")


def experiment(config: Config) -> dict[str, Any]:
    """Return the settings that a run folder is bound to."""
    return {key: value for key, value in settings(config).items() if not is_free(key)}


def differences(stored: Config, wanted: Config) -> list[str]:
    before, after = experiment(stored), experiment(wanted)
    return [f"{key}: {before[key]} -> {after[key]}" for key in after if before[key] != after[key]]


def experiment_name(config: Config) -> str:
    """Name an experiment, whatever its seed, as in ``z2cnn-hue3-1a2b3c``."""
    # Defaults are left out, so that a release that adds a key keeps the name.
    defaults = experiment(Config()) | {"seed": config.seed}
    chosen = {key: value for key, value in experiment(config).items() if value != defaults[key]}
    if config.data.source in OWN_DATA:
        chosen["data"] = Path(config.data.root or "").name
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()
    return f"{config.model.name.replace('/', '-')}-{config.model.group}-{digest[:6]}"


def default_folder_name(config: Config) -> str:
    return f"{experiment_name(config)}-seed{config.seed}"
