"""Loading a config, as schema, then preset or file, then ``key=value``, and checking it."""

import math
import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from lit_ceq.errors import UserError, unknown
from lit_ceq.names import TIMM, check_model, parse_augmentation, parse_group
from lit_ceq.runs.folder import RunFolder
from lit_ceq.runs.identity import PATH_KEYS, default_folder_name, settings
from lit_ceq.runs.schema import Config
from lit_ceq.runs.typed_yaml import build, parse_words, read_yaml

MAX_IMAGE_SIDE = 4096

Rule = tuple[str, Callable[[Any], bool]]
POSITIVE: Rule = ("above 0", lambda x: 0 < x < math.inf)
NOT_NEGATIVE: Rule = ("0 or more", lambda x: 0 <= x < math.inf)
FRACTION: Rule = ("at least 0 and below 1", lambda x: 0 <= x < 1)
HUE_RANGE: Rule = (
    "[low, high] in degrees, such as [300, 420] to pass through red",
    lambda x: len(x) == 2 and -math.inf < x[0] <= x[1] < math.inf,
)
HOSPITAL: Rule = ("from 0 to 4", lambda x: 0 <= x <= 4)
RULES: dict[str, Rule] = {
    **dict.fromkeys(PATH_KEYS, ("a path", bool)),
    "seed": ("from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32),
    "data.size": (f"from 1 to {MAX_IMAGE_SIDE}", lambda x: 1 <= x <= MAX_IMAGE_SIDE),
    "data.batch_size": ("2 or more, for batch norm", lambda x: x >= 2),
    "data.workers": NOT_NEGATIVE,
    "data.val_fraction": ("between 0 and 1", lambda x: 0 < x < 1),
    "data.hues.train": HUE_RANGE,
    "data.hues.test_a": HUE_RANGE,
    "data.hues.test_b": HUE_RANGE,
    "data.val_hospital": HOSPITAL,
    "data.test_hospital": HOSPITAL,
    "model.drop_stages": NOT_NEGATIVE,
    "model.width": POSITIVE,
    "model.step": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "optimizer.lr": POSITIVE,
    "optimizer.head_lr_factor": POSITIVE,
    "optimizer.momentum": FRACTION,
    "optimizer.weight_decay": NOT_NEGATIVE,
    "optimizer.warmup": FRACTION,
    "optimizer.label_smoothing": FRACTION,
    "trainer.epochs": POSITIVE,
    "trainer.max_steps": POSITIVE,
    "trainer.val_every_n_steps": POSITIVE,
    "trainer.style_mix": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "trainer.devices": POSITIVE,
    "trainer.num_nodes": POSITIVE,
    "trainer.accumulate": POSITIVE,
    "trainer.log_every_n_steps": POSITIVE,
    "trainer.checkpoint_every_seconds": NOT_NEGATIVE,
}


def presets() -> dict[str, Path]:
    folder = Path(str(files("lit_ceq.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Return the checked config for a preset's name or a YAML file, with absolute paths.

    >>> load_config("mnist", ["model.group=hue4"]).model.group
    'hue4'
    """
    changes = parse_words(Config, overrides)
    values = _file_values(str(source))
    if "trainer.epochs" in changes:
        values.pop("trainer.max_steps", None)  # which would silently win
    config = build(Config, values | changes)
    config.model.name, config.model.group = config.model.name.lower(), config.model.group.lower()
    check(config)
    config.data.root = _absolute(config.data.root)
    config.data.cache_dir = _absolute(config.data.cache_dir)
    if isinstance(config.model.pretrained, str):
        config.model.pretrained = str(_absolute(config.model.pretrained))
    config.run_dir = _absolute(
        config.run_dir or f"runs/{config.name}/{default_folder_name(config)}"
    )
    return config


def check(config: Config) -> None:
    """Refuse values that have the right type but cannot work."""
    for key, value in settings(config).items():
        if key in RULES and value is not None and not RULES[key][1](value):
            raise UserError(f"{key} must be {RULES[key][0]}, not {value!r}.")
    _check_model(config)
    for entry in config.data.augment:
        parse_augmentation(str(entry))
    data, trainer = config.data, config.trainer
    check_batch_divides(config, (trainer.devices or 1) * (trainer.num_nodes or 1))
    if data.val_hospital == data.test_hospital:
        raise UserError(f"data.val_hospital and data.test_hospital are both {data.val_hospital}.")
    if data.source == "folder" and data.root is None:
        raise UserError("Say where the images are: data.root=FOLDER, or data.root=MANIFEST.csv.")
    if data.source.startswith("mnist") and data.size not in (None, 28):
        raise UserError("MNIST's digits are 28 pixels a side. Leave data.size out.")


def _check_model(config: Config) -> None:
    model, is_timm = config.model, config.model.name.startswith(TIMM)
    check_model(model.name, model.pretrained, model.drop_stages, model.encoding)
    parse_group(model.group, model.edges)
    if config.trainer.one_turn and (not is_timm or model.pool == "max"):
        raise UserError(
            "trainer.one_turn needs a timm model that averages its copies. Set it to false."
        )
    if config.trainer.sync_batchnorm and is_timm:
        raise UserError(
            "trainer.sync_batchnorm cannot serve timm models, whose norms may hold activations."
        )
    if config.optimizer.head_lr_factor != 1 and (model.name, model.head) == ("z2cnn", "invariant"):
        raise UserError("optimizer.head_lr_factor needs a linear head, and z2cnn has none.")


def check_batch_divides(config: Config, ranks: int) -> None:
    """A launcher or a cluster profile may decide the ranks after the config is loaded."""
    data, parts = config.data, ranks * config.trainer.accumulate
    if data.batch_size % parts:
        raise UserError(
            f"data.batch_size={data.batch_size} is the global batch, so devices × nodes × "
            f"accumulate = {parts} must divide it. "
            f"Try {data.batch_size + -data.batch_size % parts}."
        )


def _file_values(source: str) -> dict[str, Any]:
    """Read a preset or a file, on top of the preset that it names under ``preset``."""
    path = presets().get(source.lower(), Path(source).expanduser())
    if not path.is_file():
        raise unknown("preset or file", source, presets())
    values = read_yaml(path)
    if (run := RunFolder(path.parent)).config_path == path and run.record_path.exists():
        values["run_dir"] = str(run.path)  # the folder may have moved
    base = values.pop("preset", None)
    if base is not None and base not in list(presets()):
        raise unknown("preset", base, presets())
    inherited = _file_values(base) if base else {}
    if "trainer.epochs" in values:
        inherited.pop("trainer.max_steps", None)
    return inherited | values | {"name": values.get("name") or path.stem}


def _absolute(path: str | None) -> str | None:
    return None if path is None else os.path.normpath(Path(path).expanduser().absolute())
