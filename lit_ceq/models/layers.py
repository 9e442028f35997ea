"""Parts that the backbones share."""

import math

from torch import Tensor, nn

from lit_ceq.names import Reduction
from lit_ceq.nn import Group, GroupBatchNorm2d, GroupConv2d


class Backbone(nn.Module):
    """Maps normalized copies, (order × batch, 3, height, width), to equivariant feature maps.

    ``mean`` and ``deviation`` are the normalization that it expects, and ``reduction`` is the
    way of pooling over the group that suits it.
    """

    out_channels: int
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)
    reduction: Reduction = "max"

    def summarize(self, maps: Tensor) -> Tensor:
        """Pool over space, to (order × batch, out_channels)."""
        return maps.mean((2, 3))

    def early_layers(self) -> list[nn.Module]:
        """Return the layers whose outputs' statistics hold an image's style."""
        return []


def level_width(width: int, group: Group) -> int:
    """Narrow a plain network's width so that the parameter count stays about the same."""
    return max(int(width / math.sqrt(group.order)), 1)


class ConvNorm(nn.Sequential):
    """A group convolution and its batch norm, which inference folds into one."""

    def __init__(
        self,
        group: Group,
        in_channels: int,
        out_channels: int,
        size: int,
        stride: int = 1,
        padding: int = 0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.conv = GroupConv2d(group, in_channels, out_channels, size, stride, padding, bias=bias)
        self.norm: nn.Module = GroupBatchNorm2d(out_channels)
