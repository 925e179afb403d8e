"""Running a TensorDict network with given weights, alone or as an ensemble, without vmap."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.nn import biased_softplus, skip_existing
from torch import Tensor, nn
from torchrl.modules import ConvNet, GRUModule, LSTMModule
from torchrl.modules.models.utils import SquashDims

from rlnb._internals.modules import WRAPPERS, children_of, has_any_hooks
from rlnb.losses._batches import find
from rlnb.losses._layers import RULES, WEIGHTLESS
from rlnb.losses._steps import (
    CHAINS,
    STEP_RULES,
    Opaque,
    Values,
    only_passes_on,
    steps_of,
)
from rlnb.losses._weights import Weights, lent, members

# Runs an LSTMModule or a GRUModule: (module, weights, input) -> output.
RunRecurrent = Callable[[Any, Weights, Tensor], Tensor]

# These steps have no form for an ensemble.
_UNSTACKED = frozenset(STEP_RULES) - WRAPPERS

# Modules that give the same output for the same input and change nothing, dropout aside.
_REPEATABLE = (
    CHAINS
    | WEIGHTLESS
    | {*RULES, *STEP_RULES, nn.ModuleList, nn.ModuleDict, biased_softplus}
    | {LSTMModule, GRUModule, nn.LSTM, nn.GRU}
    | {ConvNet, SquashDims, nn.Flatten, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GroupNorm}
    | {nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d}
)


class Network:
    """A module as a function of its weights and its inputs.

    Its steps run on a dict of tensors. A layer that is not understood is called as it is, with the
    weights lent to it, and so is the whole module if it needs a TensorDict. A ``Network`` lasts for
    one call of a loss, so a hook or a layer added between calls is always seen.
    """

    def __init__(self, module: Any, *, one_by_one: bool = False, part_of: Any = None) -> None:
        self.module, self.whole = module, module if part_of is None else part_of
        self.steps = None if skip_existing() else steps_of(module)
        steps = self.steps or []
        kinds = {type(step) for step in steps}
        self.recurrent = not kinds.issubset(STEP_RULES)
        self.opaque = self.steps is None or Opaque in kinds
        self.data_keys: list[NestedKey] = module.in_keys
        if self.recurrent:
            self.opaque = self.opaque or _reads_last_state(steps)
            self.data_keys = _without_states(module.in_keys, steps)
        if self.opaque and (self.recurrent or _reads_group(steps)):
            self.steps = None
        self.stacks = not self.opaque and kinds.isdisjoint(_UNSTACKED)
        self._repeatable: bool | None = None
        # With dropout, the order of the draws tells a loop from one batched call.
        if one_by_one and self.stacks:
            self.stacks = self.is_repeatable()

    def run(
        self,
        weights: Weights,
        data: Any,
        rnn: RunRecurrent | None = None,
        *,
        only: NestedKey | None = None,
    ) -> Any:
        """The network's inputs and outputs by key, or ``only`` one. ``data`` is left as it was."""
        steps, values = self.steps, self.inputs(data)
        if steps and only is not None and only_passes_on(steps[-1], only):
            steps = steps[:-1]
        if steps is not None and not self.opaque and (rnn is not None or not self.recurrent):
            return _run_steps(steps, weights, values, rnn)
        with lent(weights):
            if steps is not None and self.takes(values):
                return _run_steps(steps, weights, values, None)
            return self.module(data.copy())

    def takes(self, values: Values) -> bool:
        """Whether ``values`` can stand in for a TensorDict, in a call without a ``rnn``."""
        if self.steps is None or self.recurrent or len(values) < len(self.data_keys):
            return False
        return all(type(value) is Tensor for value in values.values())

    def run_ensemble(
        self,
        weights: Weights,
        size: int,
        data: Any,
        key: NestedKey,
        rnn: RunRecurrent | None = None,
    ) -> Tensor:
        """The output ``key`` of every member on the same ``data``, stacked on a new first dim."""
        if self.stacks:
            return self.run_stacked(weights, size, data, rnn)[key]
        return torch.stack([self.run(one, data, rnn)[key] for one in members(weights, size)])

    def run_stacked(
        self, weights: Weights, size: int | None, data: Any, rnn: RunRecurrent | None = None
    ) -> Values:
        """Every member at once. Without ``size``, ``data`` has a row for each member already."""
        values = self.inputs(data)
        if size is not None:
            for key, value in values.items():
                values[key] = value.expand(size, *value.shape)
        return _run_steps(self.steps or [], weights, values, partial(_member_by_member, rnn))

    def is_repeatable(self) -> bool:
        """Whether a second pass over the same input is sure to equal the first."""
        if self._repeatable is None:
            self._repeatable = _is_repeatable(self.module)
        return self._repeatable

    def inputs(self, data: TensorDictBase | Values) -> Values:
        """What ``data`` holds of ``data_keys``."""
        values = Values()
        for key in self.data_keys:
            if (value := find(data, key)) is not None:
                values[key] = value
        return values


def _run_steps(steps: list[Any], weights: Weights, values: Values, rnn: Any) -> Values:
    for step in steps:
        if rule := STEP_RULES.get(type(step)):
            rule(step, weights, values)
        else:
            values[step.out_keys[0]] = rnn(step, weights, values[step.in_keys[0]])
    return values


def _member_by_member(rnn: Any, step: Any, weights: Weights, x: Tensor) -> Tensor:
    """A fused RNN kernel takes one set of weights, so each member gets a regular call."""
    own = {core: weights[core] for core in children_of(step).values()}
    pairs = zip(members(own, len(x)), x.unbind(0), strict=True)
    return torch.stack([rnn(step, one, rows) for one, rows in pairs])


def _rnns(steps: list[Any]) -> list[Any]:
    return [step for step in steps if type(step) not in STEP_RULES]


def _without_states(keys: list[NestedKey], steps: list[Any]) -> list[NestedKey]:
    """``keys``, less the states and "is_init" that the RNNs alone read."""
    marks = {key for step in _rnns(steps) for key in step.in_keys[1:]}
    marks -= {key for step in steps if type(step) in STEP_RULES for key in step.in_keys}
    return [key for key in keys if key not in marks]


def _reads_group(steps: list[Any]) -> bool:
    """Whether a step may read, as a whole, a group in which another writes an entry."""
    nested = [key for step in steps for key in step.out_keys if isinstance(key, tuple)]
    groups = {unravel_key(key[:depth]) for key in nested for depth in range(1, len(key))}
    return any(key in groups for step in steps for key in step.in_keys)


def _reads_last_state(steps: list[Any]) -> bool:
    """Whether a step reads the final state of an RNN, which the fused path does not keep."""
    states = {key for step in _rnns(steps) for key in step.out_keys[1:]}
    return any(key in states for step in steps for key in step.in_keys)


def _is_repeatable(part: nn.Module) -> bool:
    if type(part) not in _REPEATABLE or has_any_hooks(part):
        return False
    if "module" in vars(part):  # a plain function, which may do anything
        return False
    if isinstance(part, nn.RNNBase):
        return not (part.training and part.dropout)
    if type(part) is nn.Dropout:
        return not (part.training and part.p)
    return all(map(_is_repeatable, children_of(part).values()))
