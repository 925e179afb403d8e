import pytest
import torch
from torch import nn

from rlnb._internals.recurrent import flat_weight_names


@pytest.mark.parametrize("bias", [True, False])
def test_weight_names_are_in_the_order_of_the_kernel(bias):
    gru = nn.GRU(3, 4, num_layers=2, bias=bias)
    x, h = torch.randn(5, 2, 3), torch.randn(2, 2, 4)
    weights = [getattr(gru, name) for name in flat_weight_names(gru)]
    y, _ = torch.gru(x, h, weights, bias, 2, 0.0, False, False, False)
    assert torch.equal(y, gru(x, h)[0])
