"""With stored states and marks under "next" TorchRL is right, and so it is the oracle."""

import pytest
import torch
from tensordict.nn import TensorDictSequential
from torchrl import objectives
from torchrl.modules import ProbabilisticActor

import rlnb
from rlnb import lab
from tests.losses.builders import assert_close, assert_train_alike, with_targets_apart
from tests.losses.recurrent.reference import ACTIONS, HIDDEN, batch_of, linear, marks, network

RAGGED = marks("x..x....", "..xx..x.", "........")


def discrete_sac(library, kind="lstm", shared=False, **rnn_options):
    torch.manual_seed(1)
    body = network(kind, "logits", ACTIONS, **rnn_options)
    critic = network(kind, "action_value", ACTIONS, "critic", **rnn_options)
    if shared:
        head = linear("memory", "action_value", (HIDDEN, ACTIONS))
        critic = TensorDictSequential(*body[:2], head)
    actor = ProbabilisticActor(body, ["logits"], distribution_class=torch.distributions.Categorical)
    options = {"action_space": "categorical", "num_actions": ACTIONS, "deactivate_vmap": True}
    return with_targets_apart(library.DiscreteSACLoss(actor, critic, **options))


def stored_batch(layers=1):
    """Random states, which are zero at every other start, as at the start of an episode."""
    batch = batch_of(RAGGED)
    batch["next", "is_init"] = RAGGED
    kept = ~(RAGGED & (RAGGED.cumsum(1) % 2 == 0)).unsqueeze(-1)
    for key in ("memory_h", "memory_c", "critic_h", "critic_c"):
        batch[key] = torch.randn(3, 8, layers, HIDDEN) * kept
        batch["next", key] = torch.randn(3, 8, layers, HIDDEN)
    return batch


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("options", [{"num_layers": 3}, {"bias": False}, {"shared": True}])
def test_training_goes_as_in_torchrl(kind, options):
    ours, theirs = (discrete_sac(library, kind, **options) for library in (rlnb, objectives))
    assert_train_alike(ours, theirs, stored_batch(options.get("num_layers", 1)))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-10), (torch.bfloat16, 0.05)])
def test_other_precisions(dtype, tolerance):
    batch = stored_batch().apply(lambda x: x.to(dtype) if x.is_floating_point() else x)
    ours, theirs = (discrete_sac(lib).to(dtype)(batch.clone()) for lib in (rlnb, objectives))
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), atol=tolerance, rtol=tolerance)


def test_autocast():
    batch = stored_batch()
    expected = discrete_sac(objectives)(batch.clone())["loss_qvalue"]
    with torch.autocast("cpu", torch.bfloat16):
        actual = discrete_sac(rlnb)(batch.clone())["loss_qvalue"]
    torch.testing.assert_close(actual.float(), expected, atol=0.05, rtol=0.05)


def test_the_stored_states_are_left_as_they_were():
    batch = stored_batch()
    before = batch.clone()
    discrete_sac(rlnb)(batch)
    assert_close(batch.exclude("td_error").to_dict(), before.to_dict())


def test_a_batch_without_is_init_is_refused_by_name():
    with pytest.raises(KeyError, match="is_init"):
        discrete_sac(rlnb)(stored_batch().exclude("is_init", ("next", "is_init")))


def test_memory_grows_with_the_real_steps_at_ten_times_the_size():
    def allocated(longest):
        is_init = torch.zeros(3 * longest, 1, dtype=torch.bool)
        is_init[longest::2] = True  # one long episode, and as many short ones as it has steps
        loss, batch = discrete_sac(rlnb), batch_of(is_init)
        return lab.count({"loss": lambda: loss(batch.copy())})["loss"].bytes

    assert allocated(3000) < 11 * allocated(300)
