"""One step of a Gymnasium env, with the conversions chosen once from its specs.

``GymEnv`` finds its action key, its specs and their encoders again at every step. None of them
changes during a rollout.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec, Unbounded
from torchrl.envs import GymWrapper

from rlnb._internals import rollouts as private
from rlnb._internals.containers import entries_of, new_tensordict

_NO_BATCH = torch.Size()


def _is_box(spec: TensorSpec) -> bool:
    # Bounded and Unbounded build one of TorchRL's own subclasses, by dtype.
    return isinstance(spec, (Bounded, Unbounded)) and type(spec).__module__ == Bounded.__module__


def _action_reader(env: GymWrapper) -> Callable[[Tensor], Any]:
    spec = env.action_spec
    if _is_box(spec):
        return lambda action: action.numpy(force=True)
    if type(spec) is OneHot and spec.ndim == 1 and not spec.use_register:
        return lambda action: int(action.long().argmax(-1))
    if type(spec) is Categorical and spec.shape.numel() == 1:
        return int
    return env.read_action


def _encoder(spec: TensorSpec) -> Callable[[Any], Tensor]:
    """From what Gymnasium returns to a tensor of ``spec``. It may share the env's memory."""
    if not _is_box(spec):
        return lambda value: spec.encode(value, ignore_device=True)
    shape, dtype = tuple(spec.shape), torch.empty(0, dtype=spec.dtype).numpy().dtype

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
        self.encode_reward = _encoder(env.reward_spec)
        self.encoders = {key: _encoder(spec) for key, spec in env.observation_spec.items()}
        self.first_key = next(iter(self.encoders))
        self.constant = torch.zeros(1, dtype=torch.bool, device="cpu") if share_flags else None

    def __call__(self, data: TensorDict) -> TensorDictBase:
        action = self.read_action(entries_of(data)[self.action_key])
        observation, reward, terminated, truncated, _ = self.gym.step(action)
        if isinstance(observation, dict):
            entries = self._encode_dict(observation)
        else:
            entries = {self.first_key: self.encoders[self.first_key](observation)}
        entries["reward"] = self.encode_reward(0 if reward is None else 0 + reward)
        if self.constant is None or terminated or truncated:
            entries["truncated"] = _flag(truncated)
            entries["done"] = _flag(terminated or truncated)
            entries["terminated"] = _flag(terminated)
        else:
            entries["truncated"] = entries["done"] = entries["terminated"] = self.constant
        return new_tensordict(entries, _NO_BATCH, self.device)

    def _encode_dict(self, observation: dict[str, Any]) -> dict[str, Tensor]:
        if "state" in observation and "observation" not in observation:  # TorchRL renames it
            observation = dict(observation)
            observation["observation"] = observation.pop("state")
        return {key: self.encoders[key](value) for key, value in observation.items()}


def _flag(value: Any) -> Tensor:
    return torch.from_numpy(np.array((bool(value),)))
