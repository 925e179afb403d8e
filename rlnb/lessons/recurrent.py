"""Lesson 7: ways to run an RNN across resets, runs on cue recall, and their pictures.

Each way takes a batch-first `nn.LSTM` or `nn.GRU`, inputs [rows, steps, features] and flags
[rows, steps] that mark where an episode starts, and starts each episode from a zero state.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import GRUModule, LSTMModule, QValueActor, set_recurrent_mode
from torchrl.objectives import DQNLoss, SoftUpdate

from rlnb import lab
from rlnb.benchmarks import cue_recall as task
from rlnb.lab import Candidate
from rlnb.losses.recurrent import Layout, Unrolled, run_rnn, weight_names

FEATURES = 16

# Where episodes end differs from batch to batch in training, and a kernel is set up for each shape.
LAYOUTS = 32
_SHADES = ["#88CCEE", "#DDCC77", "#CC99BB", "#99DDBB", "#EEAA88", "#BBBBEE"]
_EMPTY = "", "#f2f2f2"
Cell = tuple[str, str]  # its text and its colour


def cleared(state: Any, starts: Tensor) -> Any:
    """The state of an LSTM or a GRU, with zeros in the rows that `starts` marks."""
    if isinstance(state, tuple):
        return tuple(cleared(part, starts) for part in state)
    return None if state is None else state.masked_fill(starts.unsqueeze(-1), 0)


def cut_at_resets(rnn: nn.RNNBase, x: Tensor, is_init: Tensor) -> Tensor:
    """One call for each stretch of time in which no row resets."""
    cuts = _with_row_starts(is_init).any(0).nonzero()[:, 0].tolist()
    sizes = [end - start for start, end in pairwise([*cuts, x.shape[1]])]
    state, outputs = None, []
    for start, piece in zip(cuts, x.split(sizes, 1), strict=True):
        output, state = rnn(piece, cleared(state, is_init[:, start]))
        outputs.append(output)
    return torch.cat(outputs, 1)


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
    naive: Callable[..., Tensor] | None = None,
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
        **({"naive": timed(partial(naive, rnn))} if naive else {}),
        "torchrl": timed(partial(by_torchrl, module)),
        "cut at resets": timed(partial(cut_at_resets, rnn)),
        "padded": timed(partial(padded, rnn)),
        "bucketed": timed(partial(bucketed, rnn)),
        "packed": timed(partial(packed, rnn)),
        "rlnb": timed(partial(by_rlnb, module)),
        "floor, no resets": timed(lambda x, _: rnn(x)[0], check=False),
    }


def memory(
    resets: float = 0.02, width: int = 64, rows: int = 16, steps: int = 64, **_: Any
) -> float:
    """A generous estimate for an explorer. Padding each episode to a whole row takes the most."""
    return 4.0 * width * (40 * rows * (1 + resets * steps) * steps + 100 * width)


@dataclass(repr=False)
class Run:
    """What was seen after each collection of one training run."""

    returns: list[float] = field(default_factory=list)  # of the greedy policy
    values: list[Tensor] = field(default_factory=list)  # see `values_of_the_right_action`

    def __repr__(self) -> str:
        return f"A run of {len(self.returns)} collections on cue recall"

    def _repr_png_(self) -> Any:
        return plot_runs({"this run": self})._repr_png_()

    def test(self, env: Any, actor: Any, loss: Any) -> None:
        """Plays one greedy episode in each env, and notes the return and the critics' values."""
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            episodes = env.rollout(task.STEPS, actor)
            self.returns.append(episodes["next", "reward"].sum().item() / len(episodes))
            self.values.append(values_of_the_right_action(loss, episodes))

    def error(self) -> float:
        """How far the final Q-values are from the true ones, on average over the steps."""
        return (self.values[-1] - true_values()).abs().mean().item()


def values_of_the_right_action(loss: Any, episodes: TensorDictBase) -> Tensor:
    """For each step, the lower critic's Q of the action that matches the cue, over all episodes."""
    critic, values = loss.qvalue_network, []
    for weights in loss.qvalue_network_params.unbind(0):
        with weights.to_module(critic), set_recurrent_mode(True):
            values.append(critic(episodes.select("observation", "is_init"))["action_value"])
    lowest = torch.stack(values).amin(0)
    cue = episodes["observation"][:, :1, 0]
    return torch.where(cue > 0, lowest[..., 1], lowest[..., 0]).mean(0)


def true_values() -> Tensor:
    return task.true_q_values(torch.tensor(1.0))[:, 1]


def plot_runs(runs: Mapping[str, Run]) -> Any:
    """The return and the first step's Q as training goes on, and the final Q at every step."""
    figure, (returns, first, final) = lab.figure(columns=3, width=9.5, height=3.1)
    truth = {"color": "black", "linestyle": ":", "zorder": 3}
    for name, run in runs.items():
        updates = [task.UPDATES * (number + 1) for number in range(len(run.returns))]
        returns.plot(updates, run.returns, color=lab.colour(name))
        first.plot(updates, [values[0] for values in run.values], color=lab.colour(name))
        final.plot(run.values[-1], "o-", markersize=4, color=lab.colour(name), label=name)
    first.axhline(true_values()[0], **truth)
    final.plot(true_values(), **truth, label="true value")
    returns.set(title="Return", xlabel="updates", ylabel="reward per episode", ylim=(-0.5, 1.1))
    first.set(title="Q at the first step", xlabel="updates", ylabel="Q (reward)")
    final.set(title="Q after training", xlabel="step of the episode", ylabel="Q (reward)")
    final.sharey(first)
    final.autoscale(axis="y")
    figure.legend(loc="outside upper center", ncols=len(runs) + 1, frameon=False)
    return lab.picture(figure, f"Returns and Q-values of {' and '.join(runs)}")


def dqn_on_slices(slices: int = 3, length: int = 4) -> tuple[Any, TensorDictBase]:
    """TorchRL's loss, and a flat batch from a `SliceSampler`. The batch stores the RNN's states."""
    policy = QValueActor(task.make_critic(), action_space="categorical")
    loss = DQNLoss(policy, action_space="categorical")
    SoftUpdate(loss, tau=task.TAU)  # or TorchRL warns that there is no updater
    with torch.no_grad():
        steps = task.make_env(policy, envs=4, steps=100).rollout(50, policy)
    steps["episode"] = torch.arange(len(steps)).unsqueeze(-1).expand(steps.shape)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(steps.numel()),
        sampler=SliceSampler(slice_len=length, traj_key="episode"),
    )
    buffer.extend(steps.reshape(-1))
    return loss, buffer.sample(slices * length)


def draw_arrangements(x: Tensor, is_init: Tensor) -> Any:
    """A small batch of numbers as it is stored, padded, and in lanes. Each episode has a colour."""
    layout = Layout.of(is_init, x.shape[1])
    episode = np.repeat(np.arange(len(layout)), layout.lengths)
    pairs = zip(x.flatten().tolist(), episode, strict=True)
    cells = [(f"{value:g}", _SHADES[number % len(_SHADES)]) for value, number in pairs]

    rows = [cells[start : start + x.shape[1]] for start in range(0, len(cells), x.shape[1])]
    episodes = [cells[s : s + n] for s, n in zip(layout.starts, layout.lengths, strict=True)]
    padded = [row + [_EMPTY] * (layout.lengths.max() - len(row)) for row in episodes]
    plan = layout.plan(np.zeros(len(layout), bool))
    (block,) = plan.blocks
    lanes = [[[*cells, _EMPTY][n] for n in lane] for lane in plan.step_of_cell.view(block).T]

    panels = {"as stored": rows, "padded": padded, "in lanes": lanes}
    widths = [len(grid[0]) for grid in panels.values()]
    figure, axes = lab.figure(3, width=8.4, height=0.5 + 0.33 * len(padded), width_ratios=widths)
    for panel, (name, grid) in zip(axes, panels.items(), strict=True):
        _draw_cells(panel, grid, height=len(padded))
        panel.set_title(f"{name}: {len(grid) * len(grid[0])} cells", fontsize=10)
    return lab.picture(figure, "Diagram: three arrangements of one batch")


def draw_histories(episode: Any) -> Any:
    """The cue that each pass of a critic reads in one episode of cue recall."""
    root, following = episode["observation"], episode["next", "observation"]
    layout = Layout.of(episode["is_init"], len(episode))
    joined = Unrolled(layout, layout, episode.batch_size).join(root, following)[0]
    passes = {
        "the critic reads": (root, 0),
        'a target on "next" reads': (following, 1),
        "an unrolled target reads": (joined, 0),
    }
    grid = [[None] * skip + [_cue_cell(step) for step in steps] for steps, skip in passes.values()]
    figure, axes = lab.figure(width=7.5, height=2.0)
    _draw_cells(axes, grid, height=len(grid))
    for row, name in enumerate(passes):
        axes.text(-0.7, row, name, ha="right", va="center", fontsize=9)
    for step in range(len(joined)):
        axes.text(step, -0.65, f"$o_{{{step}}}$", ha="center", fontsize=10)
    axes.set_title("The cue in each observation", fontsize=10, pad=22)
    return lab.picture(figure, "Diagram: the cue in each history")


def _cue_cell(observation: Tensor) -> Cell:
    cue = int(observation[0])
    return (f"{cue:+}".replace("-", "−"), _SHADES[1]) if cue else ("0", _EMPTY[1])


def _draw_cells(axes: Any, grid: Sequence[Sequence[Cell | None]], height: int) -> None:
    for row, cells in enumerate(grid):
        for column, cell in enumerate(cells):
            if cell is not None:
                text, shade = cell
                axes.bar(column, 0.9, 0.94, row - 0.45, color=shade, edgecolor="#999", lw=0.6)
                axes.text(column, row, text, ha="center", va="center", fontsize=9)
    axes.set(xlim=(-0.6, max(map(len, grid)) - 0.4), ylim=(height - 0.4, -0.6))
    axes.set_axis_off()
