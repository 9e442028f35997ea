"""How far from equivariant whole models are, with random weights, in float32."""

from collections.abc import Iterator
from typing import Any

import torch

from lit_ceq import create_model, equivariance_error
from lit_ceq.report.formats import TextTable

# Each model's arguments, and the group that the images move by.
CASES: list[tuple[dict[str, Any], str]] = [
    ({"group": "none"}, "hue3"),
    ({"group": "hue3"}, "hue3"),
    ({"group": "hue3"}, "hue7"),
    ({"group": "none", "frame": "hue"}, "hue7"),
    ({"group": "hue4-sat3"}, "hue4"),
    ({"group": "none"}, "p4m"),
    ({"group": "p4m"}, "p4m"),
    *(
        (arguments, shift)
        for shift in ("sat3", "lum3")
        for arguments in ({"group": "none"}, {"group": shift}, {"group": shift, "edges": "reflect"})
    ),
]
NAMES = ("z2cnn", "resnet18", "resnet50")


def tables() -> Iterator[TextTable]:
    rows = [
        [_label(**arguments), shift, *(_errors(name, arguments, shift) for name in NAMES)]
        for arguments, shift in CASES
    ]
    title = "Relative error of the logits on shifted noise, in eval / training mode"
    yield TextTable(["Model", "Shifted by", *NAMES], rows, title)


def _label(group: str, **others: str) -> str:
    return ", ".join([group, *(f"{key}={value}" for key, value in others.items())])


def _errors(name: str, arguments: dict[str, Any], shift: str) -> str:
    torch.manual_seed(0)
    model = create_model(name, **arguments)
    images = torch.rand(4, 3, 48, 48) * (1 + torch.rand(4, 3, 1, 1)) / 2  # each with a color cast
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        model(torch.rand_like(images))  # real statistics, or eval mode would shrink the features
    errors = (equivariance_error(model.train(mode), images, shift) for mode in (False, True))
    return " / ".join(f"{error:.0e}" for error in errors)
