import torch

from rlnb._internals import stacking
from rlnb._internals.batching import hide_at_this_level
from rlnb._internals.recording import overload_for


def test_a_hidden_tensor_outlives_its_level_and_works_in_the_next():
    whole = torch.arange(6.0).view(2, 3)
    hidden = hide_at_this_level(whole)
    for _ in range(2):
        stacking.open_level(2)
        total = hidden.sum()
        stacking.close_level()
        assert stacking.is_hidden(total) and stacking.unhidden(total).tolist() == [3, 12]
    assert stacking.unhidden(hidden) is whole


def test_a_mode_is_taken_off_and_put_on_again():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert stacking.take_off_mode(mode) and not stacking.take_off_mode(mode)
        stacking.put_on_mode(mode)


def test_an_overload_is_found_by_its_arguments():
    x = torch.empty(0)
    assert overload_for("lerp_", (x, x, 0.5), {}) is torch.ops.aten.lerp_.Scalar
    assert overload_for("lerp_", (x,), {}) is None


def test_a_tensor_that_owns_its_memory_can_take_anothers_contents():
    tensor = torch.zeros(3)
    for alias in (torch.Tensor.detach, torch.Tensor.numpy, lambda each: each[0]):
        user = alias(tensor)
        assert not stacking.owns_its_memory(tensor)
        del user
        assert stacking.owns_its_memory(tensor)
    stacking.swap_contents(tensor, torch.ones(2))
    assert tensor.tolist() == [1, 1]
