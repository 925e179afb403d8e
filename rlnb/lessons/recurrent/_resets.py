"""Ways to run an RNN over rows of steps in which episodes reset.

Each takes a batch-first `nn.LSTM` or `nn.GRU`, inputs [rows, steps, features] and flags
[rows, steps] that mark where an episode starts, and starts each episode from a zero state.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

from rlnb.lab import Candidate
from rlnb.losses.recurrent import Layout, run_rnn, weight_names

FEATURES = 16
# Where episodes end differs from batch to batch in training, and a kernel is set up for each shape.
LAYOUTS = 32


def cleared(state: Any, starts: Tensor) -> Any:
    """The state of an LSTM or a GRU, with zeros in the rows that `starts` marks."""
    if isinstance(state, tuple):
        return tuple(cleared(part, starts) for part in state)
    return None if state is None else state.masked_fill(starts.unsqueeze(-1), 0)


def stepped(rnn: nn.RNNBase, x: Tensor, is_init: Tensor) -> Tensor:
    """One call for each step."""
    return _in_pieces(rnn, x, is_init, list(range(x.shape[1])))


def cut_at_resets(rnn: nn.RNNBase, x: Tensor, is_init: Tensor) -> Tensor:
    """One call for each stretch of time in which no row resets."""
    return _in_pieces(rnn, x, is_init, _with_row_starts(is_init).any(0).nonzero()[:, 0].tolist())


def padded(rnn: nn.RNNBase, x: Tensor, is_init: Tensor) -> Tensor:
    """One call, with a row for each episode, as long as the longest."""
    rows, real = _pad(x, *_episodes(is_init))
    return rnn(rows)[0][real].unflatten(0, is_init.shape)


def packed(rnn: nn.RNNBase, x: Tensor, is_init: Tensor) -> Tensor:
    """One call on a `PackedSequence`, which holds no padding."""
    starts, lengths = _episodes(is_init)
    rows, real = _pad(x, starts, lengths)
    output, _ = rnn(pack_padded_sequence(rows, lengths.cpu(), True, enforce_sorted=False))
    return pad_packed_sequence(output, True)[0][real].unflatten(0, is_init.shape)


def bucketed(rnn: nn.RNNBase, x: Tensor, is_init: Tensor, growth: int = 4) -> Tensor:
    """One call for each group of episodes whose lengths are within a factor `growth`."""
    starts, lengths = _episodes(is_init)
    bucket = ((lengths.max() / lengths).log() / torch.tensor(growth).log()).long()
    outputs, places = [], []
    for number in bucket.unique():
        chosen = bucket == number
        rows, real = _pad(x, starts[chosen], lengths[chosen])
        outputs.append(rnn(rows)[0][real])
        episode, time = real.nonzero(as_tuple=True)
        places.append(starts[chosen][episode] + time)
    return torch.cat(outputs)[torch.cat(places).argsort()].unflatten(0, is_init.shape)


def _in_pieces(rnn: nn.RNNBase, x: Tensor, is_init: Tensor, cuts: list[int]) -> Tensor:
    sizes = [end - start for start, end in pairwise([*cuts, x.shape[1]])]
    state, outputs = None, []
    for start, piece in zip(cuts, x.split(sizes, 1), strict=True):
        output, state = rnn(piece, cleared(state, is_init[:, start]))
        outputs.append(output)
    return torch.cat(outputs, 1)


def _with_row_starts(is_init: Tensor) -> Tensor:
    flags = is_init.clone()
    flags[:, 0] = True
    return flags


def _episodes(is_init: Tensor) -> tuple[Tensor, Tensor]:
    """The first step of each episode, counted through the whole batch, and its length."""
    starts = _with_row_starts(is_init).flatten().nonzero()[:, 0]
    return starts, starts.diff(append=starts.new_tensor([is_init.numel()]))


def _pad(x: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """A row for each episode, and which of its cells are real."""
    time = torch.arange(int(lengths.max()), device=x.device)
    real = time < lengths.unsqueeze(-1)
    return x.flatten(0, 1)[(starts.unsqueeze(-1) + time) * real], real


def by_rlnb(module: LSTMModule | GRUModule, x: Tensor, is_init: Tensor) -> Tensor:
    weights = [module.get_parameter(name) for name in weight_names(module)]
    return run_rnn(module, weights, x, Layout.of(is_init, x.shape[1]))


def by_torchrl(module: LSTMModule | GRUModule, x: Tensor, is_init: Tensor) -> Tensor:
    with set_recurrent_mode(True):
        return module(TensorDict(x=x, is_init=is_init.unsqueeze(-1), batch_size=is_init.shape))["y"]


def across_resets(
    resets: float = 0.02,
    width: int = 64,
    rows: int = 16,
    steps: int = 64,
    cell: str = "LSTM",
    device: torch.device | str = "cpu",
) -> dict[str, Candidate]:
    """Forward and backward through one RNN. The fraction `resets` of steps start an episode."""
    kind = {"LSTM": LSTMModule, "GRU": GRUModule}[cell]
    module = kind(FEATURES, width, in_key="x", out_key="y", device=device)
    rnn = getattr(module, cell.lower())
    x = torch.randn(rows, steps, FEATURES, device=device)
    layouts = (torch.rand(LAYOUTS, rows, steps, device=device) < resets).unbind()

    def timed(way: Callable[[Tensor, Tensor], Tensor], check: bool = True) -> Candidate:
        def run(is_init: Tensor) -> list[Tensor]:
            y = way(x, is_init)
            return [y, *torch.autograd.grad(y.square().mean(), list(rnn.parameters()))]

        return Candidate(run, partial(next, cycle(layouts)), check=check)

    return {
        "naive step by step": timed(partial(stepped, rnn)),
        "torchrl": timed(partial(by_torchrl, module)),
        "cut at resets": timed(partial(cut_at_resets, rnn)),
        "padded": timed(partial(padded, rnn)),
        "bucketed": timed(partial(bucketed, rnn)),
        "packed": timed(partial(packed, rnn)),
        "rlnb": timed(partial(by_rlnb, module)),
        "floor, no resets": timed(lambda x, _: rnn(x)[0], check=False),
    }


def across_resets_bytes(
    resets: float = 0.02, width: int = 64, rows: int = 16, steps: int = 64, **_: Any
) -> float:
    """A generous estimate for an explorer. Padding each episode to a whole row takes the most."""
    return 4.0 * width * (40 * rows * (1 + resets * steps) * steps + 100 * width)
