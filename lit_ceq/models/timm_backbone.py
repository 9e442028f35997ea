"""Any timm model as a backbone: converted where that is safe, and as shared copies elsewhere."""

from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm import models
from torch import Tensor, nn

from lit_ceq.errors import UserError, nearest
from lit_ceq.models.conversion import check_conversion, convert
from lit_ceq.models.layers import Backbone
from lit_ceq.nn import Group
from lit_ceq.nn.groups import turn, turn_back

# These classes also build the ResNeXts and the MobileNets.
CONVERTED = (
    models.ResNet,
    models.ResNetV2,
    models.ByobNet,
    models.RegNet,
    models.DenseNet,
    models.EfficientNet,
    models.MobileNetV3,
    models.ConvNeXt,
)


class TimmBackbone(Backbone):
    """Maps (order × batch, 3, height, width) to feature maps, and those to vectors.

    The network runs once per turn, since no weights exist for turned filters. Outside the
    converted families the feature maps are 1×1, and the color copies never meet.
    """

    reduction = "mean"

    def __init__(self, group: Group, name: str, pretrained: bool | str, drop_stages: int) -> None:
        super().__init__()
        self.group = group
        self.network = _create(name, pretrained)
        facts = self.network.pretrained_cfg
        self.mean, self.deviation = (tuple(map(float, facts[key])) for key in ("mean", "std"))
        self.fixed_size = tuple(facts["input_size"][1:]) if facts.get("fixed_input_size") else None
        self.has_maps = isinstance(self.network, CONVERTED) and self.fixed_size is None
        self.stages = self.network.feature_info if self.has_maps else []
        self.out_channels, self.is_cut = self.network.head_hidden_size, bool(drop_stages)
        if drop_stages:
            if not 0 < drop_stages < len(self.stages):
                most = max(len(self.stages) - 1, 0)
                raise UserError(f"drop_stages can be at most {most} for timm/{name}.")
            self.stages = self.stages[:-drop_stages]
            _cut_after(self.network, self.stages[-1]["module"])
            self.out_channels = self.stages[-1]["num_chs"]
        if self.has_maps and group.colors:
            check_conversion(self.network, f"timm/{name}")
        if self.has_maps:
            convert(self.network, group.without_turns()).to(memory_format=torch.channels_last)

    def forward(self, copies: Tensor) -> Tensor:
        if self.group.turns == 1:
            return self._maps(copies)
        colors, turns = self.group.order // self.group.turns, self.group.turns
        views = copies.unflatten(0, (colors, turns, -1)).unbind(1)
        # One batch if the shapes allow, so that batch norm sees all turns together.
        shapes = 1 if copies.shape[2] == copies.shape[3] else 2
        maps: dict[int, Tensor] = {}
        for elements in (range(first, turns, shapes) for first in range(shapes)):
            images = torch.stack([turn_back(views[e], e) for e in elements], 1).flatten(0, 2)
            features = self._maps(images).unflatten(0, (colors, len(elements), -1)).unbind(1)
            maps |= {e: turn(each, e) for e, each in zip(elements, features, strict=True)}
        return torch.stack([maps[e] for e in range(turns)], 1).flatten(0, 2)

    def _maps(self, images: Tensor) -> Tensor:
        if self.fixed_size not in (None, images.shape[2:]):
            images = F.interpolate(images, self.fixed_size, mode="bilinear")
        if self.has_maps:
            return self.network.forward_features(
                images.contiguous(memory_format=torch.channels_last)
            )
        return self.network(images)[:, :, None, None]

    def summarize(self, maps: Tensor) -> Tensor:
        """Pool over space, with the layers that the network has after its pool."""
        if self.is_cut:  # an inner stage's features can run into the hundreds
            return F.layer_norm(super().summarize(maps), [self.out_channels])
        return self.network.forward_head(maps) if self.has_maps else maps.flatten(1)

    def early_layers(self) -> list[nn.Module]:
        names = [stage["module"] for stage in self.stages if stage["reduction"] in (4, 8)]
        return [self.network.get_submodule(name) for name in names]


def _cut_after(network: nn.Module, path: str) -> None:
    """Remove every later layer. The converted families declare layers in the order they run."""
    for part in path.split("."):
        names = [name for name, _ in network.named_children()]
        for later in names[names.index(part) + 1 :]:
            setattr(network, later, nn.Identity())
        network = network.get_submodule(part)


def _create(name: str, pretrained: bool | str) -> Any:
    if not timm.is_model(name):
        guess = nearest(name.partition(".")[0], timm.list_models())
        hint = f" Did you mean 'timm/{guess}'?" if guess else ""
        raise UserError(f"timm has no model {name!r}.{hint} timm.list_models() lists them.")
    source = {}
    if isinstance(pretrained, str):
        source = {"file": str(Path(pretrained).expanduser())}
        if not Path(source["file"]).is_file():
            raise UserError(f"pretrained is true, false or a weights file, not {pretrained!r}.")
    try:
        network = timm.create_model(
            name, bool(pretrained), num_classes=0, pretrained_cfg_overlay=source
        )
    except Exception as error:  # the hub's, the file format's and timm's own have no common class
        hint = ""
        if pretrained is True:
            hint = " Without internet, run lit-ceq prepare elsewhere, or set pretrained to a file."
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot create timm/{name}: {cause}{hint}") from error
    if (channels := network.pretrained_cfg["input_size"][0]) != 3:  # type: ignore[index]
        raise UserError(f"timm/{name} takes {channels} channels, and not RGB.")
    return network
