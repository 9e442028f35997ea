"""Layers that are equivariant to color, turns and mirrors.

Features are (group order × batch, channels, height, width): all images under the first group
element, then all under the second, and so on. Any layer that treats the images of a batch
alike, such as an activation, a pool or a batch norm, is therefore equivariant as it stands.
Under p4 and p4m, a layer with a stride must also be one of these.
"""

from lit_ceq.nn.check import equivariance_error
from lit_ceq.nn.conv import GroupConv2d
from lit_ceq.nn.frame import Frame
from lit_ceq.nn.groups import Group
from lit_ceq.nn.lift import GroupPool, Lift
from lit_ceq.nn.norm import GroupBatchNorm2d
from lit_ceq.nn.strides import GroupMaxPool2d

__all__ = [
    "Frame",
    "Group",
    "GroupBatchNorm2d",
    "GroupConv2d",
    "GroupMaxPool2d",
    "GroupPool",
    "Lift",
    "equivariance_error",
]
