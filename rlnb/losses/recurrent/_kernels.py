"""Run an LSTM or a GRU on PyTorch's fused kernel, over a batch in which episodes reset."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchrl.modules import GRUModule, LSTMModule

from rlnb._internals.modules import flat_weight_names
from rlnb.losses.recurrent._layout import Lanes, Layout
from rlnb.networks import core_of

RecurrentModule: TypeAlias = LSTMModule | GRUModule
State = tuple[Tensor, ...]  # (h, c) for an LSTM and (h,) for a GRU

# The sigmoid of this is zero in every floating-point type, and half precision can hold it.
SHUT = -3e4


def weight_names(module: RecurrentModule) -> list[str]:
    """The names of `module`'s parameters, in the order that `run_rnn` takes them."""
    prefix = "lstm" if isinstance(module, LSTMModule) else "gru"
    return [f"{prefix}.{name}" for name in flat_weight_names(core_of(module))]


@torch.compiler.disable  # the shapes depend on where the episodes end
def run_rnn(
    module: RecurrentModule,
    weights: Sequence[Tensor],
    x: Tensor,
    layout: Layout,
    state: State = (),
) -> Tensor:
    """The output of a `fusable` module with these weights, for `x` of shape [*batch, features].

    `state` holds stored states, each [*batch, layers, size]. Only those at the first step of a
    sequence are read. Without them every sequence starts from zero.
    """
    core = core_of(module)
    if x.shape[-1] != core.input_size or x.numel() != layout.size * core.input_size:
        raise ValueError(
            f"{type(module).__name__} needs {core.input_size} features for each of "
            f"{layout.size} steps, but {module.in_keys[0]!r} has shape {tuple(x.shape)}. "
            "Give it a tensor of shape [*batch, input_size]."
        )
    _keep_freed_workspaces()
    weights = weights if x.is_cpu else _in_one_buffer(weights)
    steps = x.reshape(layout.size, -1)
    first = _first_states(core, state, layout)
    if layout.length is not None:
        rows = steps.view(len(layout), layout.length, -1)
        y, _ = _fused(core, weights, rows, first or _zeros(core, len(layout), x), batch_first=True)
    elif x.device.type == "cpu":
        y = _in_rectangles(core, weights, steps, layout, first)
    else:
        y = _packed(core, weights, steps, layout, first)
    return y.reshape(*x.shape[:-1], -1)


def _in_one_buffer(weights: Sequence[Tensor]) -> list[Tensor]:
    """cuDNN wants the matrices and then the biases side by side, or it warns and copies them.

    It keeps room for biases even where there are none. Views of stacked weights never lie so.
    """
    order = sorted(range(len(weights)), key=lambda index: weights[index].ndim == 1)
    parts = [weights[index].flatten() for index in order]
    if weights[order[-1]].ndim == 2:
        parts.append(weights[0].new_zeros(len(weights) * len(weights[0])))
    views = dict(zip(order, torch.cat(parts).split([len(part) for part in parts]), strict=False))
    return [views[index].view(weight.shape) for index, weight in enumerate(weights)]


@cache
def _keep_freed_workspaces() -> None:
    """Allocate one large block and free it untouched, once in a process.

    The CPU kernel takes megabytes of workspace at each call. glibc hands freed memory back to the
    system once it exceeds twice the largest block freed so far (counting blocks up to 32 MiB), so
    a new process would fault every workspace in again at every update.
    """
    np.empty(30 * 2**20, np.uint8)


def _in_rectangles(
    core: nn.RNNBase, weights: Sequence[Tensor], x: Tensor, layout: Layout, first: State
) -> Tensor:
    """On a CPU the fused kernel takes only rectangles: a packed batch gets a slow loop."""
    alone = np.ones(len(layout), bool)
    plan = layout.plan(_has_state(first, len(layout)) if core.mode == "LSTM" else alone)
    if plan.shares_lanes:
        y = _with_reset_steps(core, weights, x, plan, _lane_states(core, first, plan, x))
        # A shut gate multiplies by zero, which does not stop a NaN from reaching the next sequence.
        if not y.detach().sum().isnan():
            return y
        plan = layout.plan(alone)
    return _down_stairs(
        core, weights, pad(x, (0, 0, 0, 1)), plan, _lane_states(core, first, plan, x)
    )


def _with_reset_steps(
    core: nn.RNNBase, weights: Sequence[Tensor], x: Tensor, plan: Lanes, state: State
) -> Tensor:
    """Reset an LSTM from inside the kernel, so that sequences can follow each other in a lane.

    One more input feature is 1 in the empty cell between two sequences and 0 elsewhere. Its weight
    shuts every gate, so that c = 0·c + 0·g and h = 0·tanh(c): the state of a new episode.
    """
    each = len(weights) // core.num_layers
    for layer in range(core.num_layers):
        input_weight, *others = weights[layer * each : (layer + 1) * each]
        flagged = pad(x, (0, 1, 0, 1))
        flagged[-1, -1] = 1
        shutting = [pad(input_weight, (0, 1), value=SHUT), *others]
        x = _down_stairs(core, shutting, flagged, plan, tuple(s[layer, None] for s in state))
    return x


def _down_stairs(
    core: nn.RNNBase, weights: Sequence[Tensor], x: Tensor, plan: Lanes, state: State
) -> Tensor:
    """Run each rectangle from the state that the last one left. `x[-1]` fills the empty cells."""
    cells = x.index_select(0, plan.step_of_cell)
    blocks = cells.split([steps * lanes for steps, lanes in plan.blocks])
    outputs = []
    for block, (steps, lanes) in zip(blocks, plan.blocks, strict=True):
        going_on = tuple(s[:, :lanes] for s in state)
        y, state = _fused(core, weights, block.view(steps, lanes, -1), going_on, batch_first=False)
        outputs.append(y.flatten(0, 1))
    joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return joined.index_select(0, plan.cell_of_step)


def _packed(
    core: nn.RNNBase, weights: Sequence[Tensor], x: Tensor, layout: Layout, first: State
) -> Tensor:
    """cuDNN takes sequences of unlike lengths as they are."""
    plan, batch_sizes = layout.packing
    state = _lane_states(core, first, plan, x)
    kernel, hidden = _kernel_for(core, state)
    options = core.bias, core.num_layers, 0.0, torch.is_grad_enabled(), False
    y = kernel(x.index_select(0, plan.step_of_cell), batch_sizes, hidden, weights, *options)[0]
    return y.index_select(0, plan.cell_of_step)


def _fused(
    core: nn.RNNBase, weights: Sequence[Tensor], x: Tensor, state: State, batch_first: bool
) -> tuple[Tensor, State]:
    """The call that `nn.LSTM` and `nn.GRU` make, without the module around it."""
    kernel, hidden = _kernel_for(core, state)
    layers, training = len(state[0]), torch.is_grad_enabled()
    y, *last = kernel(x, hidden, weights, core.bias, layers, 0.0, training, False, batch_first)
    return y, tuple(last)


def _kernel_for(core: nn.RNNBase, state: State) -> tuple[Any, Any]:
    """The kernel, and `state` in the form that it takes."""
    return (torch.lstm, state) if core.mode == "LSTM" else (torch.gru, state[0])


def _state_sizes(core: nn.RNNBase) -> tuple[int, ...]:
    if core.mode == "LSTM":
        return core.proj_size or core.hidden_size, core.hidden_size
    return (core.hidden_size,)


def _zeros(core: nn.RNNBase, lanes: int, like: Tensor) -> State:
    return tuple(like.new_zeros(core.num_layers, lanes, size) for size in _state_sizes(core))


def _first_states(core: nn.RNNBase, stored: State, layout: Layout) -> State:
    """The stored state at the start of each sequence, as [layers, sequences, size]."""
    if not stored:
        return ()
    first = []
    for state, size in zip(stored, _state_sizes(core), strict=True):
        shape = core.num_layers, size
        if state.shape[-2:] != shape or state.shape[:-2].numel() != layout.size:
            raise ValueError(
                f"The stored state has shape {tuple(state.shape)}, but this {core.mode} needs "
                f"[*batch, {core.num_layers}, {size}]. If it is another network's state, give each "
                "recurrent module state keys of its own."
            )
        by_layer = state.reshape(layout.size, *shape).index_select(0, layout.first_steps)
        first.append(by_layer.transpose(0, 1).contiguous())
    return tuple(first)


def _lane_states(core: nn.RNNBase, first: State, plan: Lanes, like: Tensor) -> State:
    if not first:
        return _zeros(core, len(plan.openers), like)
    return tuple(state.index_select(1, plan.openers) for state in first)


def _has_state(first: State, sequences: int) -> np.ndarray:
    """Which sequences start from a state that a reset step would not give them."""
    found = np.zeros(sequences, bool)
    for state in first:
        found |= state.requires_grad or (state != 0).any(2).any(0).numpy()
    return found
