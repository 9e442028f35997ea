"""ResNets (He et al., 2016) over any group."""

from torch import Tensor, nn

from lit_ceq.errors import unknown
from lit_ceq.models.layers import Backbone, ConvNorm, level_width
from lit_ceq.names import Stem
from lit_ceq.nn import Group, GroupMaxPool2d

# Blocks per stage, and how much wider a block's output is than its inside.
RESNETS = {
    "resnet18": ((2, 2, 2, 2), 1),
    "resnet34": ((3, 4, 6, 3), 1),
    "resnet50": ((3, 4, 6, 3), 4),
}


class Block(nn.Module):
    """A residual block: two 3×3 convolutions or, if it expands, a bottleneck."""

    def __init__(self, group: Group, channels: int, width: int, expansion: int, stride: int):
        super().__init__()
        out_channels = width * expansion
        if expansion == 1:
            shapes = [(channels, width, 3, stride, 1), (width, width, 3, 1, 1)]
        else:
            shapes = [
                (channels, width, 1, 1, 0),
                (width, width, 3, stride, 1),
                (width, out_channels, 1, 1, 0),
            ]
        layers = [layer for s in shapes for layer in (ConvNorm(group, *s), nn.ReLU(inplace=True))]
        self.branch = nn.Sequential(*layers[:-1])
        same = stride == 1 and channels == out_channels
        self.shortcut = (
            nn.Identity() if same else ConvNorm(group, channels, out_channels, 1, stride)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.branch(features).add_(self.shortcut(features)).relu_()


class ResNet(nn.Sequential, Backbone):
    """The stem and four stages. ``width`` is the first stage's, in the plain network."""

    def __init__(self, group: Group, name: str, stem: Stem, width: int = 64) -> None:
        super().__init__()
        depths, expansion = RESNETS[name]
        channels = level_width(width, group)
        self.stem = _stem(group, stem, channels)
        for stage, depth in enumerate(depths):
            inside, blocks = level_width(width * 2**stage, group), nn.Sequential()
            for block in range(depth):
                stride = 2 if stage and not block else 1
                blocks.append(Block(group, channels, inside, expansion, stride))
                channels = inside * expansion
            self.add_module(f"stage{stage + 1}", blocks)
        self.out_channels = channels

    def early_layers(self) -> list[nn.Module]:
        return list(self)[1:3]


def _stem(group: Group, stem: Stem, channels: int) -> nn.Module:
    if stem == "paper":
        return nn.Sequential(ConvNorm(group, 3, channels, 3, 1, 1), nn.ReLU(inplace=True))
    if stem == "standard":
        convolution = ConvNorm(group, 3, channels, 7, 2, 3)
        return nn.Sequential(convolution, GroupMaxPool2d(group, 3, 2, 1), nn.ReLU(inplace=True))
    raise unknown("stem", stem, ["standard", "paper"])
