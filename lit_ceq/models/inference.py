"""A model's form for prediction only."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_ceq.models.classifier import Classifier
from lit_ceq.models.layers import ConvNorm
from lit_ceq.nn import GroupConv2d


@torch.no_grad()
def for_inference(model: Classifier) -> Classifier:
    """Return a copy with batch norms folded away and filters precomputed. It cannot train."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for name, module in list(model.named_modules()):
        if isinstance(module, ConvNorm) and not isinstance(module.norm, nn.Identity):
            _fold_norm(module)
        elif isinstance(module, GroupConv2d):  # comes after the ConvNorm that holds it
            module.freeze()
        elif type(module) is nn.Linear and ".mlp.fc" in name:  # as in timm's ConvNeXt
            model.set_submodule(name, _PixelLinear(module))
    return model


class _PixelLinear(nn.Module):
    """A linear layer that runs on maps as a 1×1 convolution, twice as fast on some CPUs."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != 4:
            return F.linear(input, self.weight, self.bias)
        maps = F.conv2d(input.permute(0, 3, 1, 2), self.weight[:, :, None, None], self.bias)
        return maps.permute(0, 2, 3, 1)


def _fold_norm(unit: ConvNorm) -> None:
    conv, norm = unit.conv, unit.norm.state_dict()
    scale = norm["weight"] * (norm["running_var"] + unit.norm.eps).rsqrt()
    offset = (0 if conv.bias is None else conv.bias) - norm["running_mean"]
    conv.weight.mul_(scale.repeat(conv.group.order)[:, None, None, None])
    conv.bias = nn.Parameter(norm["bias"] + offset * scale)
    unit.norm = nn.Identity()
