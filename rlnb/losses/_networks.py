"""Running a TensorDict network with given weights, alone or as an ensemble, without vmap."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import biased_softplus, skip_existing
from torch import Tensor, nn
from torchrl.modules import ConvNet, GRUModule, LSTMModule
from torchrl.modules.models.utils import SquashDims

from rlnb._internals.losses import children_of, has_hooks
from rlnb.losses._layers import RULES, WEIGHTLESS
from rlnb.losses._steps import CHAINS, STEP_RULES, WRAPPERS, Values, only_passes_on, steps_of
from rlnb.losses._weights import Weights, lent, members

# Runs an LSTMModule or a GRUModule: (module, weights, input) -> output.
RunRecurrent = Callable[[Any, Weights, Tensor], Tensor]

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

    If every part of the module is understood, its steps run on a dict of tensors. If not, it is
    called as it is, on a TensorDict, with the weights lent to it. A ``Network`` lasts for one call
    of a loss, so a hook or a layer added between calls is always seen.
    """

    def __init__(self, module: Any, *, one_by_one: bool = False, part_of: Any = None) -> None:
        self.module, self.whole = module, module if part_of is None else part_of
        self.steps = None if skip_existing() else steps_of(module)
        self.recurrent = bool(_rnns(self.steps or []))
        if self.recurrent and _reads_last_state(self.steps or []):
            self.steps = None
        self.stacks = self.steps is not None and all(map(_stacks, self.steps))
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
        steps = self.steps
        if steps is None or (self.recurrent and rnn is None):
            with lent(weights):
                return self.module(data.copy())
        if only is not None and steps and only_passes_on(steps[-1], only):
            steps = steps[:-1]
        return _run_steps(steps, weights, self._inputs(data), rnn)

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
        values = self._inputs(data)
        if size is not None:
            for key, value in values.items():
                values[key] = value.expand(size, *value.shape)
        return _run_steps(self.steps or [], weights, values, partial(_member_by_member, rnn))

    def is_repeatable(self) -> bool:
        """Whether a second pass over the same input is sure to equal the first."""
        return all(map(_is_repeatable, self.module.modules()))

    def data_keys(self) -> list[NestedKey]:
        """The keys that the network reads, but for the states and "is_init" that RNNs alone do."""
        steps = self.steps or []
        marks = {key for step in _rnns(steps) for key in step.in_keys[1:]}
        marks -= {key for step in steps if type(step) in STEP_RULES for key in step.in_keys}
        return [key for key in self.module.in_keys if key not in marks]

    def _inputs(self, data: TensorDictBase | Values) -> Values:
        values = Values()
        for key in self.data_keys() if self.recurrent else self.module.in_keys:
            if (value := data.get(key, None)) is not None:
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


def _stacks(step: Any) -> bool:
    return type(step) in WRAPPERS or type(step) not in STEP_RULES


def _rnns(steps: list[Any]) -> list[Any]:
    return [step for step in steps if type(step) not in STEP_RULES]


def _reads_last_state(steps: list[Any]) -> bool:
    """Whether a step reads the final state of an RNN, which the fused path does not keep."""
    states = {key for step in _rnns(steps) for key in step.out_keys[1:]}
    return any(key in states for step in steps for key in step.in_keys)


def _is_repeatable(part: nn.Module) -> bool:
    if type(part) not in _REPEATABLE or has_hooks(part):
        return False
    if "module" in vars(part):  # a plain function, which may do anything
        return False
    if isinstance(part, nn.RNNBase):
        return not (part.training and part.dropout)
    return not (isinstance(part, nn.Dropout) and part.training and part.p)
