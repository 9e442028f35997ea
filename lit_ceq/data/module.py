"""The DataModule that every source extends."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
import platformdirs
import torch
from lightning import LightningDataModule
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from lit_ceq.data.sampler import TrainingBatches, scoring_batches
from lit_ceq.data.split import Corpus, Split, to_rgb
from lit_ceq.runs.schema import DataConfig

STATISTICS_PIXELS = 20_000_000


class ImageDataModule(LightningDataModule, ABC):
    """Turns a source's corpus into loaders. A new source implements ``read``."""

    def __init__(self, config: DataConfig, seed: int = 0) -> None:
        super().__init__()
        self.config, self.seed = config, seed

    @abstractmethod
    def read(self) -> Corpus:
        """Prepare the data if need be, and return it. Many processes may call this at once."""

    def write_predictions(self, folder: Path, split: str, probabilities: Tensor) -> None:
        """Write a scored split's predictions into ``folder``, if the source has a format."""

    @cached_property
    def corpus(self) -> Corpus:
        return self.read()

    @property
    def cache_dir(self) -> Path:
        return Path(self.config.cache_dir or platformdirs.user_cache_path("lit-ceq"))

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """Return the RGB mean and deviation of an evenly spaced sample of the training split."""
        train = self.corpus.splits["train"]
        _, height, width, _ = train.images.shape
        count = min(len(train), max(STATISTICS_PIXELS // (height * width), 16))
        images = to_rgb(train[np.linspace(0, len(train) - 1, count).astype(np.int64)])
        deviation, mean = torch.std_mean(images.contiguous(), dim=(0, 2, 3))
        return mean.tolist(), deviation.tolist()

    def train_dataloader(self) -> DataLoader:
        """Batches from the trainer's current step to its last."""
        assert self.trainer is not None
        train, trainer = self.corpus.splits["train"], self.trainer
        batches = TrainingBatches(
            train.labels,
            self.config.batch_size,
            range(trainer.global_step, trainer.max_steps),
            self.seed,
            self.config.balance,
            trainer.accumulate_grad_batches,
            trainer.global_rank,
            trainer.world_size,
        )
        return self._loader(train, batches)

    def val_dataloader(self) -> DataLoader:
        return self.scoring_loader("val")

    def scoring_loader(self, name: str) -> DataLoader:
        """This rank's share of a split, in batches no larger than it trains on."""
        assert self.trainer is not None
        split, trainer = self.corpus.splits[name], self.trainer
        size = self.config.batch_size // (trainer.world_size * trainer.accumulate_grad_batches)
        batches = scoring_batches(len(split), size, trainer.global_rank, trainer.world_size)
        return self._loader(split, batches)

    def _loader(self, split: Split, batches: Iterable[NDArray[np.int64]]) -> DataLoader:
        assert self.trainer is not None
        return DataLoader(
            split,  # type: ignore[arg-type]
            batch_size=None,
            sampler=batches,
            num_workers=self.config.workers,
            pin_memory=self.trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # leaves the global generator to the training step
        )
