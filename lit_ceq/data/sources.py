"""The DataModule for each value of ``data.source``."""

from pkgutil import resolve_name

from lit_ceq.data.module import ImageDataModule
from lit_ceq.runs.schema import DataConfig

# By name, so that a run pays only for its own source's imports.
SOURCES = {
    "mnist": "lit_ceq.data.mnist:HueShiftMNIST",
    "mnist5k": "lit_ceq.data.mnist:HueShiftMNIST5k",
    "camelyon17": "lit_ceq.data.camelyon17:Camelyon17",
    "folder": "lit_ceq.data.folder:ImageFolder",
    "colors": "lit_ceq.data.colors:NamedColors",
}


def create_data(config: DataConfig, seed: int = 0) -> ImageDataModule:
    return resolve_name(SOURCES[config.source])(config, seed)
