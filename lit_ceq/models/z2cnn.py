"""The small network of Cohen and Welling (2016), as Yang et al. (2025) use it on digits."""

from torch import Tensor, nn

from lit_ceq.errors import UserError
from lit_ceq.models.layers import Backbone, ConvNorm, level_width
from lit_ceq.nn import Group, GroupMaxPool2d

SMALLEST_SIDE = 28


class Z2CNN(nn.Sequential, Backbone):
    """Six 3×3 convolutions and a 4×4 one, whose channels are the classes."""

    def __init__(self, group: Group, num_classes: int, width: int = 20) -> None:
        super().__init__()
        width = level_width(width, group)
        bias = group.order == 1  # as published
        for depth in range(6):
            self.append(ConvNorm(group, width if depth else 3, width, 3, bias=bias))
            if depth == 1:
                self.append(GroupMaxPool2d(group, 2))  # before the ReLU, which quarters its work
            self.append(nn.ReLU(inplace=True))
        self.append(ConvNorm(group, width, num_classes, 4, bias=bias))
        self.out_channels = num_classes

    def early_layers(self) -> list[nn.Module]:
        return [self[1], self[4]]  # the first two ReLUs

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[-2:]
        if height < SMALLEST_SIDE or width < SMALLEST_SIDE:
            raise UserError(
                f"z2cnn needs at least {SMALLEST_SIDE} pixels a side, but got {height}×{width}."
            )
        return super().forward(input)
