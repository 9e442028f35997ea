"""A small perceptron for single colors, which come as 1×1 images."""

from torch import nn

from lit_ceq.models.layers import Backbone, ConvNorm, level_width
from lit_ceq.nn import Group


class MLP(nn.Sequential, Backbone):
    """Two hidden layers that see one pixel at a time."""

    def __init__(self, group: Group, width: int = 64) -> None:
        width = level_width(width, group)
        super().__init__()
        for channels in (3, width):
            self.extend([ConvNorm(group, channels, width, 1), nn.ReLU(inplace=True)])
        self.out_channels = width
