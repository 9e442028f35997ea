"""DataLoaders that fetch whole batches."""

import os
import signal
import sys
import threading
from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from lit_ceq.data.sampler import scoring_batches
from lit_ceq.data.split import Split
from lit_ceq.runs.stopping import STOP_SIGNALS


def batch_loader(split: Split, batches: Iterable[NDArray[np.int64]], workers: int) -> DataLoader:
    return DataLoader(
        split,  # type: ignore[arg-type]
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        worker_init_fn=_outlive_stop_signals,
        pin_memory=torch.cuda.is_initialized(),
        generator=torch.Generator(),  # leaves the global generator to the training step
    )


def scoring_loader(split: Split, batch_size: int) -> DataLoader:
    """This rank's share of a split, in order. Such reads are too quick to need workers."""
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return batch_loader(split, scoring_batches(len(split), batch_size, *place), workers=0)


def _outlive_stop_signals(_worker: int) -> None:
    """Slurm signals every process of a job, and a dead worker would fail the run before it saves.

    The parent's own SIGTERM must still end a worker, or the parent would wait for it at exit.
    """
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()


def _exit_when_the_parent_says() -> None:
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)
