"""``collect``: the batches of a single-process ``Collector``, on rlnb's loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.modules import RandomPolicy
from torchrl.modules.tensordict_module.exploration import set_exploration_modules_spec_from_env

from rlnb._internals import rollouts as private
from rlnb._internals.containers import copy_containers
from rlnb.explaining import Explanation
from rlnb.rollouts.batches.layout import conform, layout_of_step
from rlnb.rollouts.loop import Loop
from rlnb.rollouts.stepping import checks
from rlnb.rollouts.stepping.engine import Engine, move
from rlnb.rollouts.stepping.job import Job
from rlnb.rollouts.stepping.random_actions import followed_policy
from rlnb.rollouts.stepping.routes import forgets_when_copied
from rlnb.seeding import seed_if_unseeded


def collect(
    env: EnvBase,
    policy: Callable[..., Any] | None = None,
    *,
    frames_per_batch: int,
    total_frames: int | None = -1,
    init_random_frames: int | None = 0,
    exploration_type: ExplorationType = ExplorationType.RANDOM,
    auto_cast_to_device: bool = False,
    storing_device: torch.device | str | int | None = None,
    capture: bool | None = None,
) -> "Collection":
    """Reset ``env`` and return an iterator over the batches that a ``Collector`` would yield.

    Episodes go on from one batch to the next. The policy is used as it is, not copied, so each
    step sees its current weights. It runs without gradients. The env is never closed.

    Args:
        env: any TorchRL env. ``rlnb.explain`` says how it will be stepped.
        policy: a function or module on a TensorDict. Without one, actions are random.
        frames_per_batch: steps times envs in each batch, rounded up to whole steps.
        total_frames: stop after this many frames, rounded up to whole batches; -1 for never.
        init_random_frames: act at random for this many frames, rounded up to whole batches.
        exploration_type: the exploration mode in which the policy runs.
        auto_cast_to_device: move the data to the policy's device and back at each step.
        storing_device: the device of the batches.
        capture: whose code may be recorded once and then replayed. None: torch's and TorchRL's.
            True: yours too, in the policy, the transforms and a torch env. False: nobody's.
    """
    checks.check_capture(capture)
    checks.check_env(env)
    checks.check_policy(policy)
    frames_per_batch = checks.as_count("frames_per_batch", frames_per_batch, least=1)
    total = -1 if total_frames is None else checks.as_count("total_frames", total_frames, -1)
    random_frames = checks.as_count("init_random_frames", init_random_frames or 0, least=-1)
    exploration_type = ExplorationType(exploration_type)
    device = None if storing_device is None else torch.device(storing_device)
    if policy is None:
        policy = RandomPolicy()
    draws_from_env = isinstance(policy, RandomPolicy) and policy.action_spec is None
    if isinstance(policy, RandomPolicy):
        policy.set_action_spec_from_env(env)
    policy = private.as_tensordict_policy(policy, env, by_position=False)
    if isinstance(policy, nn.Module):
        set_exploration_modules_spec_from_env(policy, env)
    if random_frames > 0:
        checks.check_writes_actions(policy, env)
    steps = -(-frames_per_batch // env.batch_size.numel())
    options = exploration_type, auto_cast_to_device, device, capture, draws_from_env
    return Collection(env, policy, steps, total, random_frames, *options)


class Collection:
    """The iterator that ``collect`` returns.

    It can be pickled or deep-copied, with its env and policy, and the copy goes on from the same
    step. After an error or an interrupt it can be iterated again: the unfinished batch is dropped
    and new episodes begin.

    Attributes:
        frames: how many frames it has yielded.
    """

    # The pickles of earlier releases lack these.
    _loop: Loop | None = None
    _capture: bool | None = None
    _draws_from_env = False

    def __init__(
        self,
        env: EnvBase,
        policy: Callable[..., Any],
        steps_per_batch: int,
        total_frames: int,
        init_random_frames: int,
        exploration_type: ExplorationType,
        casts: bool,
        storing_device: torch.device | None,
        capture: bool | None = None,
        draws_from_env: bool = False,
    ) -> None:
        self.env, self.policy = env, policy
        self.total_frames, self.init_random_frames = total_frames, init_random_frames
        self.exploration_type = exploration_type
        self.frames = 0
        self._steps, self._casts, self._device = steps_per_batch, casts, storing_device
        self._frames_per_batch = steps_per_batch * env.batch_size.numel()
        self._trajectories = 0
        self._capture, self._draws_from_env = capture, draws_from_env
        self._data: TensorDictBase | None = None
        with torch.no_grad():
            self._lay_out(self._current_loop())

    def __iter__(self) -> "Collection":
        return self

    def __len__(self) -> int:
        """How many batches it yields from start to end."""
        if self.total_frames < 0:
            raise TypeError("A collection without end has no length. Pass total_frames.")
        return -(-self.total_frames // self._frames_per_batch)

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for the length

    @torch.compiler.disable
    def __next__(self) -> TensorDictBase:
        if 0 <= self.total_frames <= self.frames:
            raise StopIteration
        frames_left = self.total_frames - self.frames if self.total_frames >= 0 else math.inf
        later = self._steps * (frames_left / self._frames_per_batch - 1)
        at_random = self.frames < self.init_random_frames
        job = Job(self._steps, later, at_random=at_random, new_ids=self._new_ids)
        try:
            with torch.no_grad(), set_exploration_type(self.exploration_type):
                loop = self._current_loop()
                # Unset while the env runs ahead of it, so that an interrupt leads to a reset.
                data, self._data = self._data, None
                batch, data = loop.run(self._start() if data is None else data, job)
                batch, self._data = conform(batch, self._layout), data
        except BaseException as error:
            checks.recover(self.env, error)
            if isinstance(error, StopIteration):  # a `for` loop would take it for the end
                raise RuntimeError("The env or the policy raised StopIteration.") from error
            raise
        self.frames += self._frames_per_batch
        return batch if self._device is None else move(batch, self._device)

    def _current_loop(self) -> Loop:
        if self._loop is None:
            policy = followed_policy(self.policy, self.env, self._draws_from_env)
            engine = Engine(self.env, policy, casts=self._casts, is_kept=True)
            self._loop = Loop(engine, self._capture)
        if self._loop.needs_reset(self._data):
            self._lay_out(self._loop)
        return self._loop

    def _lay_out(self, loop: Loop) -> None:
        self._data = self._start()
        checks.warn_of_lost_memory(self.policy, self._data)
        self._layout = layout_of_step(loop.engine, self._data)

    def _explanation(self) -> Explanation:
        return self._current_loop().replayer.explanation(self, self._data)

    def _start(self) -> TensorDictBase:
        seed_if_unseeded(self.env)
        data = copy_containers(self.env.reset())
        ids = self._new_ids(self.env.batch_size.numel(), data.device)
        return data.set(("collector", "traj_ids"), ids.view(self.env.batch_size))

    def _new_ids(self, count: int, device: torch.device | None) -> torch.Tensor:
        self._trajectories += count
        return torch.arange(self._trajectories - count, self._trajectories, device=device)

    def state_dict(self) -> dict[str, int]:
        """The counters. For the episodes under way too, pickle the whole object."""
        return {"frames": self.frames, "trajectories": self._trajectories}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go on counting from ``state``. The next batch begins new episodes, with unused ids."""
        self.frames, self._trajectories = state["frames"], state["trajectories"]
        self._data = None

    def __getstate__(self) -> dict[str, Any]:
        # The loop holds closures over this env, so a copy makes its own. The pending step is
        # cloned because its flags may be one shared tensor, and its arrays views of the env's.
        data = None if self._data is None else self._data.clone()
        return {**vars(self), "_loop": None, "_data": data}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if forgets_when_copied(self.env):
            self._data = None
