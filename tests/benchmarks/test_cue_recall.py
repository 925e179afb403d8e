import pickle

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.envs import check_env_specs

from rlnb.benchmarks.cue_recall import (
    ALPHA,
    GAMMA,
    CueRecall,
    make_actor,
    make_critic,
    make_env,
    make_loss,
    true_q_values,
)


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_the_cue_shows_once_and_only_the_last_action_counts():
    actor = make_actor()
    env = make_env(actor)
    check_env_specs(env)
    episodes = env.rollout(100, actor)
    assert episodes.shape == (32, 10)
    cue, flag, _ = episodes["observation"].unbind(-1)
    assert set(cue[:, 0].tolist()) == {-1, 1} and not cue[:, 1:].any()
    assert flag[:, -1].all() and not flag[:, :-1].any()
    reward = episodes["next", "reward"].squeeze(-1)
    assert not reward[:, :-1].any()
    assert torch.equal(reward[:, -1] == 1, episodes["action"][:, -1] == (cue[:, 0] > 0))
    assert make_loss(actor, make_critic(), deactivate_vmap=True)(episodes)["loss_qvalue"] > 0


def test_a_partial_reset_leaves_the_other_episodes_running():
    env = CueRecall(envs=2)
    env.rollout(3)
    env.reset(TensorDict(_reset=torch.tensor([[True], [False]]), batch_size=[2]))
    assert env.time.flatten().tolist() == [0, 3]


def test_a_pickled_env_draws_the_same_cues():
    env = CueRecall(seed=3)
    assert torch.equal(
        pickle.loads(pickle.dumps(env)).reset()["observation"], env.reset()["observation"]
    )


def test_true_values_satisfy_the_soft_bellman_equation():
    values = true_q_values(torch.tensor([-1.0, 1.0]))
    assert values[:, -1].tolist() == [[1, -1], [-1, 1]]
    following = ALPHA * (values[:, 1:] / ALPHA).logsumexp(-1, keepdim=True)
    assert_close(values[:, :-1], GAMMA * following.expand(-1, -1, 2))


def test_one_step_is_refused():
    with pytest.raises(ValueError, match="at least 2"):
        CueRecall(steps=1)
