"""One step of a Gymnasium env, with the conversions chosen once from its specs.

``GymEnv`` finds its action key, its specs and their encoders again at every step. None of them
changes during a rollout.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from rlnb._internals import rollouts as private
from rlnb._internals.containers import entries_of, new_tensordict
from rlnb._internals.specs import specs_of

_NO_BATCH = torch.Size()


def _is_box(spec: TensorSpec) -> bool:
    # Bounded and Unbounded build one of TorchRL's own subclasses, by dtype.
    return isinstance(spec, (Bounded, Unbounded)) and type(spec).__module__ == Bounded.__module__


def _action_reader(env: GymWrapper) -> Callable[[np.ndarray], Any]:
    """From an action, as an array, to what Gymnasium takes."""
    spec = env.action_spec
    if _is_box(spec):
        return np.array  # a copy, which the simulator may keep or change
    if not env.batch_size and type(spec) is OneHot and spec.ndim == 1 and not spec.use_register:
        return lambda action: int(action.argmax())
    if not env.batch_size and type(spec) is Categorical and spec.shape.numel() == 1:
        return lambda action: int(action.item())
    return lambda action: env.read_action(torch.from_numpy(action.copy()))


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _encoder(spec: TensorSpec) -> Callable[[Any], Tensor]:
    """From what Gymnasium returns to a tensor of ``spec``. It may share the env's memory."""
    if not _is_box(spec):
        return lambda value: spec.encode(value, ignore_device=True)
    shape, dtype = tuple(spec.shape), _numpy_dtype(spec.dtype)

    def encode(value: Any) -> Tensor:
        if type(value) is np.ndarray:
            ready = value.dtype == dtype and value.shape == shape
            if ready and value.flags.c_contiguous and value.flags.writeable and value.size > 1:
                return torch.from_numpy(value)
            if value.shape == shape:
                return torch.from_numpy(np.array(value, dtype, order="C"))
        elif shape == (1,) and isinstance(value, (float, int, np.floating)):
            return torch.from_numpy(np.array((value,), dtype))
        encoded = spec.encode(value, ignore_device=True)  # it leaves a tensor's shape as it is
        return encoded.reshape(shape) if encoded.numel() == spec.shape.numel() else encoded

    return encode


class GymStep:
    """Stands in for ``GymWrapper._step``.

    With ``share_flags``, every unset done flag is the one tensor ``constant``. That saves making,
    copying and testing three tensors a step, and is safe only while nobody writes to them.
    """

    def __init__(self, env: GymWrapper, share_flags: bool) -> None:
        self.env = env
        self.device = env.device
        self.action_key = env.action_key
        self.read_action = _action_reader(env)
        self.encode_reward = _encoder(specs_of(env.full_reward_spec)["reward"])
        observations = specs_of(env.full_observation_spec)
        self.encoders = {key: _encoder(spec) for key, spec in observations.items()}
        self.first_key = next(iter(self.encoders))
        first = observations[self.first_key]
        self.box_shape = tuple(first.shape) if _is_box(first) else None
        self.constant = torch.zeros(1, dtype=torch.bool, device="cpu") if share_flags else None

    def __call__(self, data: TensorDict) -> TensorDictBase:
        action = self.read_action(_as_array(entries_of(data)[self.action_key]))
        observation, reward, terminated, truncated, _ = private.gym_env_of(self.env).step(action)
        entries = self.encode_observation(observation)
        entries["reward"] = self.encode_reward(0 if reward is None else 0 + reward)
        if self.constant is None or terminated or truncated:
            entries["truncated"] = _flag(truncated)
            entries["done"] = _flag(terminated or truncated)
            entries["terminated"] = _flag(terminated)
        else:
            entries["truncated"] = entries["done"] = entries["terminated"] = self.constant
        return new_tensordict(entries, _NO_BATCH, self.device)

    def step_into(self, action: np.ndarray, outcome: dict[str, np.ndarray], row: Any) -> None:
        """The same step, written into ``row`` of arrays that exist. It makes no tensor."""
        gym = private.gym_env_of(self.env)
        observation, reward, terminated, truncated, _ = gym.step(self.read_action(action))
        if type(observation) is np.ndarray and observation.shape == self.box_shape:
            outcome[self.first_key][row] = observation
        else:
            for key, value in self.encode_observation(observation).items():
                outcome[key][row] = value.numpy()
        if not isinstance(reward, (float, int, np.floating)):
            reward = self.encode_reward(0 if reward is None else reward).numpy()
        outcome["reward"][row] = 0 + reward
        outcome["terminated"][row] = terminated
        outcome["truncated"][row] = truncated
        outcome["done"][row] = terminated or truncated

    def bind(self, given: TensorDict, outcome: TensorDict) -> Callable[[], None]:
        """A step from the action that is in ``given`` by then, into the tensors of ``outcome``."""
        action = entries_of(given)[self.action_key].numpy()
        return partial(self.step_into, action, _arrays(outcome), ...)

    def encode_observation(self, observation: Any) -> dict[str, Any]:
        if not isinstance(observation, dict):
            return {self.first_key: self.encoders[self.first_key](observation)}
        if "state" in observation and "observation" not in observation:  # TorchRL renames it
            observation = dict(observation)
            observation["observation"] = observation.pop("state")
        return {key: self.encoders[key](value) for key, value in observation.items()}


class SerialGymStep:
    """Stands in for ``SerialEnv._step``: each member writes its own row of one batch."""

    constant = None

    def __init__(self, env: SerialEnv) -> None:
        self.members = [GymStep(member, share_flags=False) for member in private.members_of(env)]
        self.action_key, self.batch_size, self.device = env.action_key, env.batch_size, env.device
        groups = (env.full_observation_spec, env.full_reward_spec, env.full_done_spec)
        self.layout = {
            key: (tuple(spec.shape), _numpy_dtype(spec.dtype))
            for group in groups
            for key, spec in group.items()
        }

    def __call__(self, data: TensorDict) -> TensorDictBase:
        outcome = {key: np.zeros(shape, dtype) for key, (shape, dtype) in self.layout.items()}
        self.step_into(_as_array(entries_of(data)[self.action_key]), outcome)
        entries = {key: torch.from_numpy(array) for key, array in outcome.items()}
        return new_tensordict(entries, self.batch_size, self.device)

    def step_into(self, actions: np.ndarray, outcome: dict[str, np.ndarray]) -> None:
        for row, member in enumerate(self.members):
            member.step_into(actions[row, ...], outcome, row)

    def bind(self, given: TensorDict, outcome: TensorDict) -> Callable[[], None]:
        """As ``GymStep.bind``."""
        actions = entries_of(given)[self.action_key].numpy()
        return partial(self.step_into, actions, _arrays(outcome))


def resets_late(env: EnvBase) -> bool:
    """Whether it is a vector env in NEXT_STEP mode, as `GymEnv(name, num_envs=n)` builds one."""
    gym = private.gym_env_of(env) if isinstance(env, GymWrapper) else None
    return getattr(getattr(gym, "autoreset_mode", None), "name", None) == "NEXT_STEP"


class VectorGymStep(GymStep):
    """``GymStep`` for a vector env.

    One that resets itself returns the first observation of the new episode, and the last one of
    the old in its info dict. That goes under "final", for ``VecGymEnvTransform`` to swap in.
    """

    def __init__(self, env: GymWrapper) -> None:
        super().__init__(env, share_flags=False)
        self.batch_size = env.batch_size
        self.resets_late = resets_late(env)
        readers = env.info_dict_reader
        reads_more = len(readers) > 1 or any(list(each.info_spec) != ["final"] for each in readers)
        self.readers = readers if reads_more else []

    def __call__(self, data: TensorDict) -> TensorDictBase:
        action = self.read_action(_as_array(entries_of(data)[self.action_key]))
        observation, reward, terminated, truncated, info = private.gym_env_of(self.env).step(action)
        done, last = terminated | truncated, None
        if self.resets_late and done.any():  # its next step would be a reset, and no transition
            last = self.encode_observation(deepcopy(observation))
            observation, _ = private.gym_env_of(self.env).reset(options={"reset_mask": done})
        entries = self.encode_observation(observation)
        entries["reward"] = self.encode_reward(0 + reward)
        for key, flags in (("truncated", truncated), ("done", done), ("terminated", terminated)):
            entries[key] = torch.from_numpy(np.array(flags)[..., None])
        outcome = new_tensordict(entries, self.batch_size, self.device)
        for reader in self.readers:
            result = reader(info, outcome)
            outcome = outcome if result is None else result
        if "final_obs" in info:
            last = self.encode_observation(_replace(observation, info["final_obs"], done))
        if last is not None:
            outcome.update({"final": new_tensordict(last, self.batch_size, self.device)})
        return outcome


def gym_step(env: EnvBase, share_flags: bool) -> GymStep | SerialGymStep:
    if isinstance(env, SerialEnv):
        return SerialGymStep(env)
    return VectorGymStep(env) if env.batch_size else GymStep(env, share_flags)


def _arrays(data: TensorDict) -> dict[str, np.ndarray]:
    return {key: value.numpy() for key, value in entries_of(data).items()}


def _replace(batch: Any, replacements: Any, where: np.ndarray) -> Any:
    """A copy of a batch of observations, with some members taken from ``replacements``."""
    members = np.flatnonzero(where)
    if isinstance(batch, dict):
        columns = {key: {i: replacements[i][key] for i in members} for key in batch}
        return {key: _replace(batch[key], columns[key], where) for key in batch}
    result = np.array(batch)
    for member in members:
        result[member] = replacements[member]
    return result


def _flag(value: Any) -> Tensor:
    return torch.from_numpy(np.array((bool(value),)))
