import pytest
import torch
from torch import nn

from lit_ceq.nn import GroupBatchNorm2d
from tests.support import relative_error


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("shape", [(6, 11, 16, 16), (3, 5, 19, 23), (1, 73, 1, 1031)])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_agrees_with_batch_norm(shape, momentum, dtype, tolerance):
    ours = GroupBatchNorm2d(shape[1], momentum=momentum)
    nn.init.normal_(ours.weight)
    nn.init.normal_(ours.bias)
    stock = nn.BatchNorm2d(shape[1], momentum=momentum).double()
    stock.load_state_dict(ours.state_dict())
    features = (torch.randn(shape) * 2 + 3).to(dtype, memory_format=torch.channels_last)
    upstream = torch.randn(shape).to(dtype)

    def results(layer, x):
        output = layer(x.requires_grad_())
        for_all = torch.autograd.grad(output, [x, layer.weight, layer.bias], upstream.to(x.dtype))
        return output, *for_all, layer.running_mean, layer.running_var

    actual = results(ours, features)
    assert "WideRow" in actual[0].grad_fn.name()
    for pair in zip(actual, results(stock, features.detach().double()), strict=True):
        assert relative_error(*pair) < tolerance
