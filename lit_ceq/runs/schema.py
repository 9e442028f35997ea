"""Every config key, with its type and default. docs/configuration.md explains them."""

from dataclasses import dataclass, field
from typing import Literal

from lit_ceq.names import (
    PUBLISHED_STEP,
    ColorSpace,
    Edges,
    Encoding,
    FrameName,
    Head,
    Reduction,
    Stem,
)

# Sources whose files users edit in place, so that a path does not identify the data.
OWN_DATA = ("folder", "colors")


@dataclass
class HueRanges:
    """Degrees from which each digit draws its hue. Validation shares the training range."""

    train: list[float] = field(default_factory=lambda: [0.0, 120.0])
    test_a: list[float] = field(default_factory=lambda: [0.0, 120.0])
    test_b: list[float] = field(default_factory=lambda: [120.0, 360.0])


@dataclass
class DataConfig:
    source: Literal["mnist", "mnist5k", "camelyon17", "folder", "colors"] = "folder"
    root: str | None = None
    cache_dir: str | None = None
    size: int | None = None
    batch_size: int = 128
    workers: int = 0
    val_fraction: float = 0.1
    balance: bool = False
    augment: list[str] = field(default_factory=list)
    hues: HueRanges = field(default_factory=HueRanges)
    rotate_digits: bool = False
    label_colors: bool = False
    hue_shifted_test: bool = False
    train_domains: list[str] = field(default_factory=list)
    val_hospital: int = 1
    test_hospital: int = 2


@dataclass
class ModelConfig:
    name: str = "resnet18"
    group: str = "hue3"
    frame: FrameName | None = None
    pretrained: bool | str = False
    drop_stages: int = 0
    head: Head = "invariant"
    pool: Reduction | None = None
    encoding: Encoding = "rgb"
    stem: Stem = "standard"
    width: int | None = None
    space: ColorSpace = "hsv"
    step: float = PUBLISHED_STEP
    edges: Edges = "clip"
    normalize: Literal["train", "half"] = "train"


@dataclass
class OptimizerConfig:
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: float = 0.001
    head_lr_factor: float = 1.0
    momentum: float = 0.9
    weight_decay: float = 0.0
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    warmup: float = 0.2
    label_smoothing: float = 0.0


@dataclass
class TrainerConfig:
    epochs: float = 10.0
    max_steps: int | None = None
    val_every_n_steps: int | None = None
    monitor: Literal["accuracy", "balanced_accuracy", "auroc"] = "balanced_accuracy"
    one_turn: bool = False
    style_mix: float = 0.0
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: int | None = None
    num_nodes: int | None = None
    accumulate: int = 1
    sync_batchnorm: bool = False
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    compile: Literal["auto"] | bool = "auto"
    log_every_n_steps: int = 50
    checkpoint_every_seconds: float = 300.0


@dataclass
class WandbConfig:
    mode: Literal["auto", "offline", "disabled"] = "auto"
    project: str = "lit-ceq"
    entity: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    upload_checkpoint: bool = False


@dataclass
class Config:
    name: str | None = None
    run_dir: str | None = None
    seed: int = 0
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
