"""How far from equivariant whole models are, with random weights, in float32."""

from collections.abc import Iterator

import torch

from lit_ceq import create_model, equivariance_error
from lit_ceq.report.formats import TextTable

# Each group, and the factor that the images are shifted along.
CASES = [
    ("none", "hue3"),
    ("hue3", "hue3"),
    ("hue4-sat3", "hue4"),
    ("none", "sat3"),
    ("sat3", "sat3"),
    ("none", "lum3"),
    ("lum3", "lum3"),
]
NAMES = ("z2cnn", "resnet18", "resnet50")


def tables() -> Iterator[TextTable]:
    rows = [[group, shift, *(_errors(n, group, shift) for n in NAMES)] for group, shift in CASES]
    title = "Relative error of the logits on shifted noise, in eval / training mode"
    yield TextTable(["Group", "Shifted by", *NAMES], rows, title)


def _errors(name: str, group: str, shift: str) -> str:
    torch.manual_seed(0)
    model, images = create_model(name, group), torch.rand(8, 3, 64, 64)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model(torch.rand_like(images))  # real statistics, or eval mode would shrink the features
    errors = (equivariance_error(model.train(mode), images, shift) for mode in (False, True))
    return " / ".join(f"{error:.0e}" for error in errors)
