"""``env.step`` with its decisions made once.

``EnvBase.step`` wraps the ``_step`` that an env's author wrote. It reads the reward and done
specs, reshapes and completes what came back, and, with transforms, copies its input and walks
them twice. Here the expected shapes are known in advance, so a well-formed outcome passes after a
few comparisons. Any other outcome goes to TorchRL's own code to be completed.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite
from torchrl.envs import EnvBase

from rlnb._internals import rollouts as private
from rlnb._internals.containers import (
    batch_size_of,
    copy_containers,
    device_of,
    entries_of,
    names_of,
    new_like,
)
from rlnb.rollouts.stepping.checks import check_rewards
from rlnb.rollouts.stepping.gym import gym_step
from rlnb.rollouts.stepping.routes import Route


class ShapeCheck:
    """Tells whether data holds every leaf of some specs, in its shape."""

    def __init__(self, *specs: Composite) -> None:
        self.specs = specs
        self.expected: dict[torch.Size, list[tuple[Any, torch.Size]]] = {}

    def passes(self, data: TensorDictBase) -> bool:
        if type(data) is not TensorDict:
            return False
        batch_size, entries = batch_size_of(data), entries_of(data)
        expected = self.expected.get(batch_size)
        if expected is None:
            # An env that is not batch-locked takes batch dimensions that its specs lack.
            expected = self.expected[batch_size] = [
                (key, batch_size[: len(batch_size) - spec.ndim] + leaf.shape)
                for spec in self.specs
                for key, leaf in spec.items(True, True)
            ]
        for key, shape in expected:
            if type(key) is not str and -1 in shape:
                return False
            value = entries.get(key) if type(key) is str else data.get(key, None)
            if value is None or value.shape != shape:
                return False
        return True


def _add_presets(outcome: TensorDictBase, presets: TensorDictBase | None) -> None:
    """Add what a policy wrote under "next", such as a recurrent state. The env's entries win."""
    if presets is None:
        return
    if type(outcome) is TensorDict and type(presets) is TensorDict:
        missing = entries_of(presets).keys() - entries_of(outcome).keys()
        if all(type(value) is torch.Tensor for value in entries_of(presets).values()):
            for key, value in entries_of(presets).items():
                if key in missing:
                    outcome.set(key, value)
            return
    outcome.update(presets.exclude(*outcome.keys(True, True)))


class DirectStep:
    """Stands in for ``env.step``: writes the outcome of an action under "next"."""

    def __init__(self, env: EnvBase, route: Route, share_flags: bool) -> None:
        self.env, self.inner = env, route.inner
        self.batch_size = env.batch_size if env.batch_locked or env.batch_size else None
        # Gymnasium leaves its input alone, and gives the right shapes.
        self.is_well_formed = route.uses_gym and not route.transforms
        share_flags = share_flags and self.is_well_formed
        self.gym = gym_step(route.inner, share_flags) if route.uses_gym else None
        self.constant = self.gym.constant if self.gym else None
        self.transforms, self.inverses = route.transforms, route.inverses
        if not self.is_well_formed:
            rewards = env.full_reward_spec
            self.has_rewards = ShapeCheck(rewards).passes
            self.is_complete = ShapeCheck(rewards, env.full_done_spec).passes
            self.has_inner_flags = ShapeCheck(route.inner.full_done_spec).passes

    def step(self, data: TensorDictBase) -> TensorDictBase:
        if type(data) is not TensorDict:
            return self.env.step(data)
        if "_step" in entries_of(data) or self.batch_size not in (None, batch_size_of(data)):
            return self.env.step(data)  # a step of some members only, or TorchRL's error
        given = data if self.is_well_formed or self.inner is self.env else self.invert(data)
        return self.finish(data, given, self.gym(given) if self.gym else self._step_inner(given))

    def invert(self, data: TensorDict) -> Any:
        """What the env inside the transforms is given."""
        data = copy_containers(data)
        for transform in self.inverses:
            data = private.invert(transform, data)
        return data

    def _step_inner(self, data: TensorDict) -> TensorDictBase:
        outcome = private.own_step(self.inner, data)
        if type(outcome) is TensorDict:
            # The env may return one container at every step, and entries are about to be added.
            return new_like(outcome, entries_of(outcome).copy())
        if not isinstance(outcome, TensorDictBase) and not hasattr(outcome, "batch_size"):
            raise TypeError(
                f"{type(self.inner).__name__}._step returned {type(outcome).__name__}. Return a "
                "TensorDict of the next observation, the reward and the done flags."
            )
        return outcome

    def finish(self, data: TensorDict, given: Any, outcome: TensorDictBase) -> TensorDictBase:
        """Pass the inner env's ``outcome`` through the transforms, and put it into ``data``."""
        entries = entries_of(data)
        presets = entries.get("next")
        if self.inner is not self.env:
            if self.inverses:
                _add_presets(outcome, given.get("next", None))
            _add_presets(outcome, presets)
            if not self.gym and not self.has_inner_flags(outcome):
                private.complete_flags(self.inner, outcome)
            for transform in self.transforms:
                outcome = private.transform_step(transform, given, outcome)
        if not self.is_well_formed and not self.is_complete(outcome):
            outcome = self._complete(outcome)
        if presets is not None:
            _add_presets(outcome, presets)
        if (
            type(outcome) is TensorDict
            and batch_size_of(outcome) == batch_size_of(data)
            and device_of(data) in (None, device_of(outcome))
            and names_of(data) is None
        ):
            entries["next"] = outcome
        else:
            data.set("next", outcome)
        return data

    def _complete(self, outcome: TensorDictBase) -> TensorDictBase:
        if not self.has_rewards(outcome):
            check_rewards(self.env, outcome)
            return private.complete_outcome(self.env, outcome)
        private.complete_flags(self.env, outcome)
        return outcome
