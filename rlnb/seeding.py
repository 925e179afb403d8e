"""One seed for everything: torch, NumPy, `random`, and the envs that nobody seeded.

This module keeps no state. All that follows from a seed lies in the three global generators, so
calling `torch.manual_seed`, `numpy.random.seed` and `random.seed` by hand does the same.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv, TransformedEnv

from rlnb._devices import devices_in_use
from rlnb._internals import seeding as private
from rlnb.versions import untried

__all__ = [
    "RandomState",
    "rewinding_randomness",
    "seed_everything",
    "seed_if_unseeded",
    "seeded",
    "side_stream",
]

# Without a seed, Gymnasium takes 128 bits from the system and torch takes 53 or more. So the size
# of a seed tells whether a person chose it.
_GYMNASIUM_ENTROPY, _TORCH_ENTROPY = 2**64, 2**32


def seed_everything(seed: int) -> None:
    """Pass ``seed`` to ``torch.manual_seed``, ``numpy.random.seed`` and ``random.seed``."""
    np.random.seed(seed)  # first, since it accepts the fewest seeds
    torch.manual_seed(seed)
    random.seed(seed)


class RandomState:
    """The states of the global generators at the moment that this object was made."""

    def __init__(self) -> None:
        self.save()

    def save(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._torch = torch.get_rng_state()
        self._devices = {x: torch.get_device_module(x).get_rng_state(x) for x in devices_in_use()}

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Draw from this state, which advances, and then put the caller's back."""
        outer = RandomState()
        self.restore()
        try:
            yield
        finally:
            self.save()
            outer.restore()


@contextmanager
def rewinding_randomness() -> Iterator[None]:
    """Leave the global generators as they were found."""
    outer = RandomState()
    try:
        yield
    finally:
        outer.restore()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block with everything seeded, and leave the generators as they were found."""
    outer_seed = torch.initial_seed()
    with rewinding_randomness():
        try:
            seed_everything(seed)
            yield
        finally:
            torch.cuda.manual_seed_all(outer_seed)  # what CUDA starts from, if it had not started


@contextmanager
def side_stream() -> Iterator[None]:
    """Run a block on numbers that follow from the present state, but neither use nor repeat it."""
    with rewinding_randomness():
        draws = random.random(), np.random.random(), torch.rand(2, device="cpu").tolist()
    with seeded(int.from_bytes(hashlib.sha256(repr(draws).encode()).digest()[:4], "big")):
        yield


def seed_if_unseeded(env: EnvBase) -> None:
    """Give each member of ``env`` that nobody has seeded a stream of its own, drawn from `random`.

    TorchRL draws from torch and NumPy but not from `random`, so its numbers stay as they were.
    Nothing is reset. A batched env is started, so call this just before the first reset.
    """
    _seed(env, random)


def _seed(env: EnvBase, source: Any) -> None:
    if isinstance(env, TransformedEnv):
        _seed(env.base_env, source)
    elif isinstance(env, GymWrapper):
        _seed_gymnasium(private.wrapped_by(env).unwrapped, source)
    elif isinstance(env, SerialEnv):
        for member in private.members_of(env):
            _seed(member, source)
    elif isinstance(env, ParallelEnv) and not private.was_seeded(env) and not untried():
        before = source.getstate()
        seeds = [source.getrandbits(128) for _ in range(env.num_workers)]
        if not any(private.call_in_workers(env, _seed_worker, seeds)):
            source.setstate(before)


def _seed_gymnasium(env: Any, source: Any) -> None:
    def stream() -> np.random.Generator:
        return np.random.default_rng(source.getrandbits(128))

    seeds = getattr(env, "np_random_seed", None)  # the old `gym` does not say
    if isinstance(seeds, tuple):  # A vector env. Its own seeding, `seed + i`, overlaps across runs.
        if max(seeds) >= _GYMNASIUM_ENTROPY:
            pairs = zip(seeds, env.get_attr("np_random"), strict=True)
            streams = [own if seed < _GYMNASIUM_ENTROPY else stream() for seed, own in pairs]
            env.set_attr("np_random", streams)
    elif seeds is not None and seeds >= _GYMNASIUM_ENTROPY:
        env.np_random = stream()


def _seed_worker(env: EnvBase, seed: int) -> bool:
    """Seed a ParallelEnv's member and its process. Return whether either needed it."""
    source = random.Random(seed)
    before = source.getstate()
    _seed(env, source)
    if torch.initial_seed() >= _TORCH_ENTROPY:
        seed_everything(source.getrandbits(32))
        # An env written in torch has already seeded its own generator from the unseeded one.
        for part in env.modules():
            for value in vars(part).values():
                if isinstance(value, torch.Generator) and value.initial_seed() >= _TORCH_ENTROPY:
                    value.manual_seed(source.getrandbits(32))
    return source.getstate() != before
