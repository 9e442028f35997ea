"""Choosing the device, the precision and compilation, and tuning the process for them."""

import ctypes
import os
import platform
from collections.abc import Callable

import platformdirs
import torch
from torch import Tensor

from lit_ceq.errors import UserError
from lit_ceq.models import Classifier
from lit_ceq.nn import GroupConv2d
from lit_ceq.progress import say

# Compiled transforms save about a second per 1.5e9 numbers transformed, and take about 30 s to
# build. This is three times the break-even point.
CPU_COMPILE_THRESHOLD = 135e9
GPU_COMPILE_STEPS = 10_000

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def choose_device(accelerator: str = "auto") -> str:
    if accelerator == "cuda" and not torch.cuda.is_available():
        raise UserError("trainer.accelerator=cuda, but PyTorch sees no GPU.")
    return "cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"


def choose_precision(device: str) -> str:
    """Use bfloat16 where the hardware computes in it. Emulated, it is slower than float32."""
    if device == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if native else "32-true"


def compiling_pays(model: Classifier, device: str, steps: int, images_per_step: int) -> bool:
    """Decide from the amount of work, never from a timing, so that the choice repeats."""
    if device == "cuda":
        return steps >= GPU_COMPILE_STEPS
    return _transformed_numbers(model) * steps * images_per_step > CPU_COMPILE_THRESHOLD


def can_compile(device: str) -> bool:
    """Try the compiler, and keep its output where later runs and other nodes find it."""
    cache = platformdirs.user_cache_path("lit-ceq") / "compiled"
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.ones(2, device=device))
    except RuntimeError as error:
        say(f"Training without compilation: {str(error).strip().splitlines()[0]}")
        return False
    return True


def compiled(model: Classifier, device: str) -> Callable[[Tensor], Tensor]:
    """Return the model's compiled forward pass.

    On a CPU only the group transforms gain from it, and the whole graph would take minutes.
    """
    if device == "cuda":
        return torch.compile(model.forward, fullgraph=True, dynamic=False)
    for layer in model.modules():
        if isinstance(layer, GroupConv2d):
            layer.compile_transforms()
    return model.forward


def tune_process() -> None:
    """Keep freed memory for the next step, and let cuDNN pick its algorithms.

    By default glibc returns every large buffer to the system, and page faults on fresh ones
    take up to half of a training step.
    """
    torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def release_memory() -> None:
    """Hand back what ``tune_process`` made this process keep."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@torch.no_grad()
def _transformed_numbers(model: Classifier) -> int:
    """Count the numbers per image that enter or leave a fast convolution."""
    assert model.input_size is not None
    counts: list[int] = []
    hooks = [
        layer.register_forward_hook(lambda _, x, y: counts.append(x[0].numel() + y.numel()))
        for layer in model.modules()
        if isinstance(layer, GroupConv2d) and layer.transforms is not None
    ]
    was_training = model.training
    model.eval()(model.mean.new_zeros(1, 3, *model.input_size))
    model.train(was_training)
    for hook in hooks:
        hook.remove()
    return sum(counts)
