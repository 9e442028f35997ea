"""Choosing the device, the precision and compilation."""

import os
from collections.abc import Callable
from pathlib import Path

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


def choose_device(accelerator: str = "auto") -> str:
    if accelerator == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    was_given_one = "SLURM_STEP_GPUS" in os.environ and Path("/dev/nvidiactl").exists()
    if accelerator == "cuda" or was_given_one:
        raise UserError(
            "This run should have a GPU, but PyTorch sees none. Check the driver and PyTorch's "
            "build, or set trainer.accelerator=cpu."
        )
    return "cpu"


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
    """Try it: a compiler or Python's headers may be missing."""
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
