"""One step of a Gymnasium env, with the conversions chosen once from its specs.

``GymEnv`` finds its action key, its specs and their encoders again at every step. None of them
changes during a rollout.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs import GymWrapper

from rlnb._internals import rollouts as private
from rlnb._internals.containers import entries_of, new_tensordict
from rlnb._internals.specs import specs_of

_NO_BATCH = torch.Size()


def _is_box(spec: TensorSpec) -> bool:
    # Bounded and Unbounded build one of TorchRL's own subclasses, by dtype.
    return isinstance(spec, (Bounded, Unbounded)) and type(spec).__module__ == Bounded.__module__


def _action_reader(env: GymWrapper) -> Callable[[Tensor], Any]:
    spec = env.action_spec
    if _is_box(spec):
        return lambda action: action.numpy(force=action.requires_grad or not action.is_cpu)
    if env.batch_size:
        return env.read_action
    if type(spec) is OneHot and spec.ndim == 1 and not spec.use_register:
        return lambda action: int(action.long().argmax(-1))
    if type(spec) is Categorical and spec.shape.numel() == 1:
        return int
    return env.read_action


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
        return spec.encode(value, ignore_device=True)

    return encode


class GymStep:
    """Stands in for ``GymWrapper._step``.

    With ``share_flags``, every unset done flag is the one tensor ``constant``. That saves making,
    copying and testing three tensors a step, and is safe only while nobody writes to them.
    """

    def __init__(self, env: GymWrapper, share_flags: bool) -> None:
        self.env = env
        self.gym = private.gym_env_of(env)
        self.device = env.device
        self.action_key = env.action_key
        self.read_action = _action_reader(env)
        self.encode_reward = _encoder(specs_of(env.full_reward_spec)["reward"])
        observations = specs_of(env.full_observation_spec)
        self.encoders = {key: _encoder(spec) for key, spec in observations.items()}
        self.first_key = next(iter(self.encoders))
        self.constant = torch.zeros(1, dtype=torch.bool, device="cpu") if share_flags else None

    def __call__(self, data: TensorDict) -> TensorDictBase:
        action = self.read_action(entries_of(data)[self.action_key])
        observation, reward, terminated, truncated, _ = self.gym.step(action)
        entries = self.encode_observation(observation)
        entries["reward"] = self.encode_reward(0 if reward is None else 0 + reward)
        if self.constant is None or terminated or truncated:
            entries["truncated"] = _flag(truncated)
            entries["done"] = _flag(terminated or truncated)
            entries["terminated"] = _flag(terminated)
        else:
            entries["truncated"] = entries["done"] = entries["terminated"] = self.constant
        return new_tensordict(entries, _NO_BATCH, self.device)

    def encode_observation(self, observation: Any) -> dict[str, Any]:
        if not isinstance(observation, dict):
            return {self.first_key: self.encoders[self.first_key](observation)}
        if "state" in observation and "observation" not in observation:  # TorchRL renames it
            observation = dict(observation)
            observation["observation"] = observation.pop("state")
        return {key: self.encoders[key](value) for key, value in observation.items()}


class VectorGymStep(GymStep):
    """The same for a vector env.

    One that resets itself returns the first observation of the new episode, and the last one of
    the old in its info dict. That goes under "final", for ``VecGymEnvTransform`` to swap in.
    """

    def __init__(self, env: GymWrapper) -> None:
        super().__init__(env, share_flags=False)
        self.batch_size = env.batch_size
        readers = env.info_dict_reader
        reads_more = len(readers) > 1 or any(list(each.info_spec) != ["final"] for each in readers)
        self.readers = readers if reads_more else []

    def __call__(self, data: TensorDict) -> TensorDictBase:
        action = self.read_action(entries_of(data)[self.action_key])
        observation, reward, terminated, truncated, info = self.gym.step(action)
        entries = self.encode_observation(observation)
        entries["reward"] = self.encode_reward(0 + reward)
        done = terminated | truncated
        for key, flags in (("truncated", truncated), ("done", done), ("terminated", terminated)):
            entries[key] = torch.from_numpy(np.array(flags)[..., None])
        outcome = new_tensordict(entries, self.batch_size, self.device)
        for reader in self.readers:
            result = reader(info, outcome)
            outcome = outcome if result is None else result
        if "final_obs" in info:
            last = self.encode_observation(_replace(observation, info["final_obs"], done))
            outcome.update({"final": new_tensordict(last, self.batch_size, self.device)})
        return outcome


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
