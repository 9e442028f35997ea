"""A model's form for prediction only."""

import copy

import torch
from torch import nn

from lit_ceq.models.classifier import Classifier
from lit_ceq.models.layers import ConvNorm
from lit_ceq.nn import GroupConv2d


@torch.no_grad()
def for_inference(model: Classifier) -> Classifier:
    """Return a copy with batch norms folded away and filters precomputed. It cannot train."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for module in list(model.modules()):
        if isinstance(module, ConvNorm) and not isinstance(module.norm, nn.Identity):
            _fold_norm(module)
        elif isinstance(module, GroupConv2d):  # comes after the ConvNorm that holds it
            module.freeze()
    return model


def _fold_norm(unit: ConvNorm) -> None:
    conv, norm = unit.conv, unit.norm.state_dict()
    scale = norm["weight"] * (norm["running_var"] + unit.norm.eps).rsqrt()
    offset = (0 if conv.bias is None else conv.bias) - norm["running_mean"]
    conv.weight.mul_(scale.repeat(conv.group.order)[:, None, None, None])
    conv.bias = nn.Parameter(norm["bias"] + offset * scale)
    unit.norm = nn.Identity()
