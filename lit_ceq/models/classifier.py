"""The one interface of every model, and its factory."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from lit_ceq.color.encodings import encode
from lit_ceq.errors import UserError, unknown
from lit_ceq.models.layers import Backbone
from lit_ceq.models.memory import keep_freed_memory
from lit_ceq.models.mlp import MLP
from lit_ceq.models.resnet import ResNet
from lit_ceq.models.z2cnn import Z2CNN
from lit_ceq.names import (
    PUBLISHED_STEP,
    TIMM,
    ColorSpace,
    Edges,
    Encoding,
    FrameName,
    Head,
    Reduction,
    Stem,
    check_model,
)
from lit_ceq.nn import Frame, Group, GroupPool, Lift


class Classifier(nn.Module):
    """Maps RGB in [0, 1], (batch, 3, height, width), to logits, (batch, classes).

    ``classes`` names the logits. ``input_size`` is the (height, width) that the model was
    trained at, if known. ``arguments`` makes ``create_model`` build the same model again.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, group: Group, backbone: Backbone, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.group, self.arguments = group, arguments
        self.classes: list[str] = arguments["classes"]
        size = arguments["input_size"]
        self.input_size: tuple[int, int] | None = size and tuple(size)  # JSON has only lists
        self.encoding, self.sees_color = arguments["encoding"], arguments["head"] == "color"
        self.frame, self.lift = Frame(arguments["frame"], group), Lift(group)
        for name, values in (("mean", backbone.mean), ("deviation", backbone.deviation)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1))
        self.backbone, self.pool = backbone, GroupPool(group, arguments["pool"])
        width = backbone.out_channels
        if self.sees_color:
            width = width * group.order // group.turns + self.frame.pose_size
        has_logits = isinstance(backbone, Z2CNN) and not self.sees_color
        self.head = nn.Identity() if has_logits else nn.Linear(width, len(self.classes))

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the equivariant feature maps, (order × batch, channels, height, width)."""
        return self._features(self.frame(images))

    def embed(self, images: Tensor) -> Tensor:
        """Return what the head sees, (batch, features)."""
        framed, pose = self.frame.with_pose(images)
        vectors = self.backbone.summarize(self._features(framed))
        if self.sees_color:
            return torch.cat([self.pool.by_color(vectors).flatten(1), pose.to(vectors.dtype)], 1)
        return self.pool(vectors)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.embed(images))

    def _features(self, framed: Tensor) -> Tensor:
        # Normalizing before the lift would break equivariance. After it, any constants are safe.
        copies = encode(self.lift(framed), self.encoding)
        return self.backbone((copies - self.mean) / self.deviation)


def create_model(
    name: str,
    group: str = "none",
    num_classes: int | None = None,
    *,
    frame: FrameName | None = None,
    pretrained: bool | str = False,
    drop_stages: int = 0,
    head: Head = "invariant",
    pool: Reduction | None = None,
    encoding: Encoding = "rgb",
    stem: Stem = "standard",
    width: int | None = None,
    space: ColorSpace = "hsv",
    step: float = PUBLISHED_STEP,
    edges: Edges = "clip",
    classes: Sequence[str] | None = None,
    input_size: tuple[int, int] | None = None,
) -> Classifier:
    """Build a classifier for ``classes``, ``num_classes`` or ten classes.

    ``width`` is that of the plain network's first layer; a group divides it by √order. A model
    named ``timm/<name>`` keeps its own widths and stem, loads ``pretrained`` weights from the hub
    or from a file, and ends ``drop_stages`` stages early. ``space``, ``step`` and ``edges`` define
    the saturation and luminance factors. With ``head="color"``, the head sees each color copy and
    the frame's pose.

    >>> model = create_model("z2cnn", group="hue3")
    >>> sum(parameter.numel() for parameter in model.parameters())
    22658
    """
    check_model(name, pretrained, drop_stages, encoding)
    if head not in get_args(Head):
        raise unknown("head", head, get_args(Head))
    if classes is None:
        classes = [str(index) for index in range(10 if num_classes is None else num_classes)]
    if num_classes not in (None, len(classes)) or not classes:
        raise UserError(f"num_classes={num_classes} does not fit the classes {list(classes)}.")
    keep_freed_memory()
    # An edge gain would scale the pretrained features of the outer copies at every layer.
    symmetry = Group(group, space, step, edges, edge_gain=not name.startswith(TIMM))
    sized = {} if width is None else {"width": width}
    backbone: Backbone
    if name.startswith(TIMM):
        from lit_ceq.models.timm_backbone import TimmBackbone  # timm takes a second to import

        backbone = TimmBackbone(symmetry, name.removeprefix(TIMM), pretrained, drop_stages)
    elif name == "z2cnn":
        backbone = Z2CNN(symmetry, len(classes), **sized)
    elif name == "mlp":
        backbone = MLP(symmetry, **sized)
    else:
        backbone = ResNet(symmetry, name, stem, **sized)
    arguments = {
        "name": name,
        "group": group,
        "frame": frame,
        "drop_stages": drop_stages,
        "head": head,
        "pool": pool or backbone.reduction,
        "encoding": encoding,
        "stem": stem,
        "width": width,
        "space": space,
        "step": step,
        "edges": edges,
        "classes": [str(label) for label in classes],
        "input_size": input_size,
    }
    return Classifier(symmetry, backbone, arguments)
