"""The returns of episodes: of test episodes, and of those that training collects."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from rlnb.experiments._planning import as_count
from rlnb.rollouts import collect, rollout
from rlnb.seeding import seed_if_unseeded, side_stream
from rlnb.stacking import for_each_member

_ENDLESS = 100_000  # steps
_STEPS_AT_A_TIME = 16


@for_each_member
def evaluate(
    env: EnvBase,
    policy: Callable[..., Any] | None,
    episodes: int = 10,
    *,
    max_steps: int | None = None,
    exploration_type: ExplorationType = ExplorationType.DETERMINISTIC,
    reward_key: NestedKey | None = None,
) -> Tensor:
    """The undiscounted return of each of ``episodes`` new episodes, with the policy in eval mode.

    Training goes on as if this had not been called, provided that ``env`` is not the one that it
    collects from. An env that nobody has seeded gets a stream of its own.

    Args:
        env: any TorchRL env. A batched one plays a round of episodes at a time.
        policy: as for ``rollout``.
        episodes: how many to play.
        max_steps: where to cut an episode short. By default it must end by itself.
        exploration_type: the exploration mode in which the policy runs.
        reward_key: which reward to add up, if the env has several.

    Returns:
        A tensor of shape ``[episodes]``, or ``[episodes, agents]`` if each agent has a reward.
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"env must be a TorchRL env, not {type(env).__name__}. Try GymWrapper.")
    rounds = -(-as_count("episodes", episodes) // env.batch_size.numel())
    limit = _ENDLESS if max_steps is None else as_count("max_steps", max_steps)
    if reward_key is None and len(env.reward_keys) > 1:
        raise ValueError(f"The env has several rewards. Pass one as reward_key: {env.reward_keys}.")
    returns = []
    with side_stream(), torch.no_grad(), _eval_mode(policy), set_exploration_type(exploration_type):
        seed_if_unseeded(env)
        for _ in range(rounds):
            batches = _play(env, policy, limit, exploration_type)
            total, ended = _first_returns(batches, reward_key or env.reward_key, env, limit)
            if max_steps is None and not ended:
                raise RuntimeError(f"An episode has not ended in {limit:,} steps. Pass max_steps.")
            returns.append(total)
    return torch.cat(returns)[:episodes].squeeze(-1)


@contextmanager
def _eval_mode(policy: Any) -> Iterator[None]:
    owner = getattr(policy, "__self__", policy)  # of a method, such as `agent.act`
    modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
    modes = [module.training for module in modules]
    try:
        if modules:
            owner.eval()
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):  # parents first
            if module.training != mode:
                module.train(mode)


def _play(env: EnvBase, policy: Any, limit: int, mode: ExplorationType) -> Iterable[TensorDictBase]:
    if not env.batch_size:
        return [rollout(env, limit, policy)]
    frames = _STEPS_AT_A_TIME * env.batch_size.numel()
    batches = collect(env, policy, frames_per_batch=frames, exploration_type=mode)
    return islice(batches, -(-limit // _STEPS_AT_A_TIME))


def _first_returns(
    batches: Iterable[TensorDictBase], reward_key: NestedKey, env: EnvBase, limit: int
) -> tuple[Tensor, bool]:
    """Each member's first episode. The first ones to end, of all members, would be the shortest."""
    done_keys = [key for key in env.done_keys if key == "done" or key[-1] == "done"]
    total: Any = 0
    ends: Any = 0
    for steps in batches:
        after = steps["next"][..., :limit].reshape(env.batch_size.numel(), -1)
        limit -= after.shape[1]
        flags = [after[key].flatten(2) for key in (["done"] if "done" in done_keys else done_keys)]
        done, reward = torch.cat(flags, -1).all(-1).long(), after[reward_key]
        is_first = ends + done.cumsum(1) - done == 0
        is_first = is_first.view(*is_first.shape, *[1] * (reward.ndim - 2))
        total = total + torch.where(is_first, reward, 0).sum(1)
        ends = ends + done.sum(1, keepdim=True)
        if ends.all():
            break
    return total, bool(ends.all())


class EpisodeReturns:
    """The mean return of the last ``window`` episodes in a collector's batches.

    It uses only tensor operations of fixed shapes, so it waits for no device and works under
    ``torch.vmap``. A reward with several elements, such as one for each agent, counts as its mean.

    Attributes:
        episodes: how many have ended, as a tensor.
    """

    def __init__(
        self, window: int = 10, *, reward_key: NestedKey = "reward", done_key: NestedKey = "done"
    ) -> None:
        self.window = as_count("window", window)
        self.reward_key, self.done_key = reward_key, done_key
        self.episodes = torch.tensor(0)
        self._latest: Tensor | None = None  # returns, the newest first
        self._unfinished: Tensor | None = None  # for each env, the return so far
        self._trajectories: Tensor | None = None

    def update(self, steps: TensorDictBase) -> Tensor:
        """Take the next batch, of shape ``[*envs, time]``. Until an episode ends, return NaN."""
        if not isinstance(steps, TensorDictBase) or not steps.batch_size or not steps.numel():
            raise TypeError("Pass a batch of steps as the collector gives it: [*envs, time].")
        shape = steps.batch_size[:-1].numel(), steps.batch_size[-1]
        reward = steps["next", self.reward_key].detach().reshape(*shape, -1)
        reward = reward.to(torch.promote_types(reward.dtype, torch.float32)).mean(-1)
        done = steps["next", self.done_key].reshape(*shape, -1).all(-1)
        ids = steps.get(("collector", "traj_ids"), None)
        carried = self._carried(reward[:, 0], None if ids is None else ids.reshape(shape))

        # Number each env's episodes, and add each reward to its episode's sum.
        ends = done.cumsum(1)
        episode = ends - done.long()
        sums = torch.cat([carried[:, None], torch.zeros_like(reward)], 1)
        sums = sums.scatter_add(1, episode, reward)
        self._unfinished = sums.gather(1, ends[:, -1:])[:, 0]

        # Newest first, each return goes to its place in the window, and the rest to a spare one.
        latest = reward.new_zeros(self.window) if self._latest is None else self._latest
        returns = torch.cat([sums.gather(1, episode).T.flatten().flip(0), latest])
        is_return = torch.cat([done.T.flatten().flip(0), torch.ones_like(latest, dtype=torch.bool)])
        place = torch.where(is_return, is_return.cumsum(0) - 1, self.window).clamp(max=self.window)
        self._latest = torch.zeros_like(returns).scatter(0, place, returns)[: self.window]
        self.episodes = self.episodes + done.sum()
        return self._latest.sum() / self.episodes.clamp(max=self.window)

    def _carried(self, first_rewards: Tensor, ids: Tensor | None) -> Tensor:
        """What each env's episode had earned before this batch."""
        carried = torch.zeros_like(first_rewards) if self._unfinished is None else self._unfinished
        if carried.shape != first_rewards.shape:
            raise ValueError(
                f"The last batch had {len(carried)} envs, and this has {len(first_rewards)}. "
                "Pass each batch before reshaping it, and use one EpisodeReturns for a collector."
            )
        if ids is not None and self._trajectories is not None:
            # A collector that resets between batches abandons episodes without a done flag.
            carried = torch.where(ids[:, 0] == self._trajectories, carried, 0)
        self._trajectories = None if ids is None else ids[:, -1].clone()
        return carried
