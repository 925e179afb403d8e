import pytest
import torch
from torch import nn
from torch.nn.modules import module as modules

from rlnb._internals.recurrent import flat_weight_names, has_hooks


@pytest.mark.parametrize("bias", [True, False])
def test_weight_names_are_in_the_order_of_the_kernel(bias):
    gru = nn.GRU(3, 4, num_layers=2, bias=bias)
    x, h = torch.randn(5, 2, 3), torch.randn(2, 2, 4)
    weights = [getattr(gru, name) for name in flat_weight_names(gru)]
    y, _ = torch.gru(x, h, weights, bias, 2, 0.0, False, False, False)
    assert torch.equal(y, gru(x, h)[0])


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: modules.register_module_forward_hook(hook),
        lambda _, hook: modules.register_module_forward_pre_hook(hook),
        lambda _, hook: modules.register_module_full_backward_pre_hook(hook),
    ],
)
def test_every_kind_of_hook_is_seen(register):
    layer = nn.Linear(1, 1)
    with register(layer, print):
        assert has_hooks(layer)
    assert not has_hooks(layer)
