"""Parts that the backbones share."""

import math

from torch import nn

from lit_ceq.nn import Group, GroupBatchNorm2d, GroupConv2d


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
