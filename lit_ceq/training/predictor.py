"""Running a trained model, always in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lit_ceq.models import Classifier, for_inference
from lit_ceq.training import hardware

# Larger batches leave a CPU's cache and gain nothing.
PIXELS_PER_BATCH = {"cpu": 1 << 18, "cuda": 1 << 21}


def scoring_device(accelerator: str) -> torch.device:
    return torch.device(hardware.choose_device(accelerator))


def full_float32() -> AbstractContextManager[None]:
    """cuDNN's default, TensorFloat-32, keeps only ten bits of each number."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def predictor(model: Classifier, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from RGB to logits that gives the same answer at any batch size."""
    frozen = for_inference(model).to(device)

    @torch.inference_mode()
    def predict(images: Tensor) -> Tensor:
        with full_float32():
            return frozen(images.to(device))

    return predict


def scoring_batch_size(model: Classifier, device: torch.device) -> int:
    assert model.input_size is not None
    height, width = model.input_size
    return max(PIXELS_PER_BATCH[device.type] // (height * width * model.group.order), 1)
