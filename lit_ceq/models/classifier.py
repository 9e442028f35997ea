"""The one interface of every model, and its factory."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from lit_ceq.errors import UserError, unknown
from lit_ceq.models.memory import keep_freed_memory
from lit_ceq.models.resnet import ResNet
from lit_ceq.models.z2cnn import Z2CNN
from lit_ceq.names import PUBLISHED_STEP, ColorSpace, ModelName, Stem
from lit_ceq.nn import Group, GroupPool, Lift


class Classifier(nn.Module):
    """Maps RGB in [0, 1], (batch, 3, height, width), to logits, (batch, classes).

    ``classes`` names the logits. ``input_size`` is the (height, width) that the model was
    trained at, if known. ``arguments`` makes ``create_model`` build the same model again.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, group: Group, backbone: nn.Module, head: nn.Module, arguments: dict[str, Any]
    ) -> None:
        super().__init__()
        self.group, self.arguments = group, arguments
        self.classes: list[str] = arguments["classes"]
        self.input_size: tuple[int, int] | None = arguments["input_size"]
        self.lift = Lift(group)
        self.register_buffer("mean", torch.full((3, 1, 1), 0.5))
        self.register_buffer("deviation", torch.full((3, 1, 1), 0.5))
        self.backbone, self.pool, self.head = backbone, GroupPool(group), head

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the equivariant feature maps, (order × batch, channels, height, width)."""
        # Normalizing before the lift would break equivariance. After it, any constants are safe.
        return self.backbone((self.lift(images) - self.mean) / self.deviation)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.pool(self.forward_features(images).mean((2, 3))))


def create_model(
    name: str,
    group: str = "none",
    num_classes: int | None = None,
    *,
    stem: Stem = "standard",
    width: int | None = None,
    space: ColorSpace = "hsv",
    step: float = PUBLISHED_STEP,
    classes: Sequence[str] | None = None,
    input_size: tuple[int, int] | None = None,
) -> Classifier:
    """Build a classifier with fresh weights, for ``classes``, ``num_classes`` or ten classes.

    ``width`` is that of the plain network's first layer; a group divides it by √order.
    ``space`` and ``step`` define the saturation and luminance factors.

    >>> model = create_model("z2cnn", group="hue3")
    >>> sum(parameter.numel() for parameter in model.parameters())
    22658
    """
    if name not in get_args(ModelName):
        raise unknown("model", name, get_args(ModelName))
    if classes is None:
        classes = [str(index) for index in range(10 if num_classes is None else num_classes)]
    if num_classes not in (None, len(classes)) or not classes:
        raise UserError(f"num_classes={num_classes} does not fit the classes {list(classes)}.")
    keep_freed_memory()
    symmetry = Group(group, space, step)
    sized = {} if width is None else {"width": width}
    backbone: nn.Module
    head: nn.Module
    if name == "z2cnn":
        backbone, head = Z2CNN(symmetry, len(classes), **sized), nn.Identity()
    else:
        backbone = ResNet(symmetry, name, stem, **sized)
        head = nn.Linear(backbone.out_channels, len(classes))
    arguments = {
        "name": name,
        "group": group,
        "stem": stem,
        "width": width,
        "space": space,
        "step": step,
        "classes": [str(label) for label in classes],
        "input_size": input_size,
    }
    return Classifier(symmetry, backbone, head, arguments)
