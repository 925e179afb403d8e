"""The exercises of lesson 1."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlnb import lab
from rlnb._internals.targets import foreach_lerp_
from rlnb._internals.tensors import foreach_copy_
from rlnb.benchmarks.targets import TAU
from rlnb.lab.exercises import settings
from rlnb.targets import SoftUpdate


@torch.no_grad()
def naive_update(source: nn.Module, target: nn.Module, tau: float) -> None:
    for s, t in zip(source.parameters(), target.parameters(), strict=True):
        t.copy_((1 - tau) * t + tau * s)


Pairs = list[tuple[Tensor, Tensor]]
Step = Callable[[], Any]


def tau_for(tau: float, every: int) -> float:
    # Each update keeps 1 - tau of the gap, so `every` of them keep that to the power `every`.
    return 1 - (1 - tau) ** every


def _rates() -> Iterator[tuple[float, int]]:
    return ((tau, every) for tau in (0.5, 0.005, 0.1, 0.0, 1.0) for every in (1, 2, 8, 1000))


_OF_WHAT_IS_LEFT = "Each update closes a share of the gap that is left, not of the first gap."

catching_up = lab.Exercise(
    tau_for,
    _rates,
    inputs=lambda draw: (draw.integer(0, 100) / draw.choice(100, 10_000), draw.length()),
    mistakes={
        lambda tau, every: tau * every: _OF_WHAT_IS_LEFT,
        lambda tau, every: min(1, tau * every): _OF_WHAT_IS_LEFT,
        lambda tau, every: (1 - tau) ** every: "That is the share of the gap that remains.",
    },
)


@torch.no_grad()
def update_with_buffers(source: nn.Module, target: nn.Module, tau: float) -> None:
    for s, t in zip(source.parameters(), target.parameters(), strict=True):
        t.lerp_(s, tau)
    for latest, buffer in zip(source.buffers(), target.buffers(), strict=True):
        buffer.copy_(latest)  # a running mean is an average already, and a count has none


def _normalised(layers: int, width: int = 2) -> nn.Module:
    blocks = [(nn.Linear(width if i else 1, width), nn.BatchNorm1d(width)) for i in range(layers)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def _networks() -> Iterator[tuple[nn.Module, nn.Module, float]]:
    for tau in (0.5, 0.005, 1.0):
        for make in (partial(nn.Linear, 1, 1), partial(_normalised, 1)):
            source, target = make(), make()
            source(torch.randn(8, 1) + 5)
            yield source, target, tau


class _Scaler(nn.Module):
    """Its buffer is one that a `state_dict` leaves out."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(2), persistent=False)


def _any_networks(draw: lab.Draw) -> tuple[nn.Module, nn.Module, float]:
    kinds = [nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LayerNorm(2), _Scaler()]
    layers = [nn.Linear(2, 2, bias=False), *draw.some(kinds)]
    if draw.flag():  # a tied weight
        layers.append(nn.Linear(2, 2, bias=False))
        layers[-1].weight = layers[0].weight
    draw.choice(*layers).requires_grad_(not draw.flag())
    source = (
        nn.Sequential(layers[0], nn.Sequential(*layers[1:]))
        if draw.flag()
        else nn.Sequential(*layers)
    )
    if draw.flag():  # tensors that belong to no layer
        source.register_parameter("log_std", nn.Parameter(torch.zeros(2)))
        source.register_buffer("steps", torch.tensor(0))
    target = deepcopy(source).requires_grad_(draw.flag()).train(not draw.flag())
    if draw.flag():  # an encoder that both use
        source.encoder = target.encoder = nn.Linear(2, 2)
    return draw.trained(source), draw.trained(target), draw.choice(0.25, 0.005, 0.9, 0.0, 1.0)


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    return {name: x.detach() for name, x in [*network.named_parameters(), *network.named_buffers()]}


def _states_after(function: Callable[..., Any], source: Any, target: Any, tau: float) -> Any:
    before = _tensors(target)
    function(source, target, tau)
    after = _tensors(target)
    moved = [name for name in before if after[name].data_ptr() != before[name].data_ptr()]
    if moved:
        raise lab.Disagreement(f"The target's {moved[0]} was replaced, not written in place.")
    return after


def _copies_batch_norms(source: nn.Module, target: nn.Module, tau: float) -> None:
    update_with_buffers(source, target, tau)
    for s, t in zip(source.modules(), target.modules(), strict=True):
        if isinstance(s, nn.BatchNorm1d):
            t.load_state_dict(s.state_dict())


def _averages_the_buffers(source: nn.Module, target: nn.Module, tau: float) -> None:
    for s, t in zip(source.state_dict().values(), target.state_dict().values(), strict=True):
        t.copy_((1 - tau) * t + tau * s)


def _lerps_the_buffers(source: nn.Module, target: nn.Module, tau: float) -> None:
    for s, t in zip(source.state_dict().values(), target.state_dict().values(), strict=True):
        t.lerp_(s, tau)


@torch.no_grad()
def _shrinks_and_then_adds(source: nn.Module, target: nn.Module, tau: float) -> None:
    for s, t in zip(source.parameters(), target.parameters(), strict=True):
        t.mul_(1 - tau).add_(s, alpha=tau)
    update_with_buffers(source, target, 0.0)


def _shares_the_buffers(source: nn.Module, target: nn.Module, tau: float) -> None:
    naive_update(source, target, tau)
    for s, t in zip(source.buffers(), target.buffers(), strict=True):
        t.data = s.data


with_buffers = lab.Exercise(
    update_with_buffers,
    _networks,
    inputs=_any_networks,
    run=_states_after,
    unchanged=["source"],
    mistakes={
        naive_update: "parameters() leaves the buffers out. They are in buffers().",
        _averages_the_buffers: "A running mean is an average already. Copy it.",
        _lerps_the_buffers: "One buffer is an integer count, which has no average. Copy buffers.",
        _shares_the_buffers: "Assignment shares memory, so the target would not lag. Use copy_.",
        lambda source, target, tau: update_with_buffers(source, target, 1 - tau): (
            "tau is the source's share, and 1 - tau the target's."
        ),
        _shrinks_and_then_adds: "In a layer that both share, `mul_` shrinks the source. Use lerp_.",
        _copies_batch_norms: "A batch norm has parameters too: its gain and its bias are averaged.",
    },
)


def pairs_once(targets: list[Tensor], sources: list[Tensor]) -> Pairs:
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.data_ptr() != source.data_ptr():
            pairs.setdefault(target.data_ptr(), (target, source))
    return list(pairs.values())


def _shared_lists() -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    for targets, sources in [
        ("ac", "de"),
        ("a", "b"),  # equal values, as after a hard update, in memory of their own
        ("ab", "cd"),
        ("aa", "cc"),  # a tied weight
        ("eb", "ed"),  # an encoder that both networks use
        ("aeba", "cedc"),
        ("e", "e"),
    ]:
        for view in (lambda tensor: tensor, Tensor.detach):
            memory = dict(zip("abcde", map(torch.tensor, [0.0, 0.0, 1.0, 2.0, 3.0]), strict=True))
            yield [view(memory[t]) for t in targets], [view(memory[s]) for s in sources]


def _pairs_by_place(function: Callable[..., Pairs], targets: Any, sources: Any) -> list[str]:
    """Each tensor that is returned goes by the first place that holds its memory."""
    places: dict[int, str] = {}
    for name, tensors in {"targets": targets, "sources": sources}.items():
        for index, tensor in enumerate(tensors):
            places.setdefault(tensor.data_ptr(), f"{name}[{index}]")
    pairs = function(targets, sources)
    return [" with ".join(places.get(t.data_ptr(), "a copy") for t in pair) for pair in pairs]


def _pairs_by(key: Callable[[Tensor], Any], targets: Any, sources: Any) -> Pairs:
    pairs = zip(targets, sources, strict=True)
    return list({key(t): (t, s) for t, s in pairs if key(t) != key(s)}.values())


def _any_lists(draw: lab.Draw) -> tuple[list[Tensor], list[Tensor]]:
    """Six tensors, which may be rows of one storage. Each has one source, possibly itself."""
    rows = draw.tensor(6, draw.integer(1, 2)).unbind()
    memory = rows if draw.flag() else [row.clone() for row in rows]
    source_of = [draw.choice(*memory) for _ in memory]
    chosen = [draw.integer(0, 5) for _ in range(draw.integer(0, 8))]
    return [memory[n].detach() for n in chosen], [source_of[n].detach() for n in chosen]


tied_weights = lab.Exercise(
    pairs_once,
    _shared_lists,
    inputs=_any_lists,
    unchanged=["targets", "sources"],
    run=_pairs_by_place,
    mistakes={
        lambda *lists: _pairs_by(id, *lists): "Two objects can be views of one memory.",
        lambda *lists: _pairs_by(
            float, *lists
        ): "Tensors that are equal today may differ tomorrow.",
        lambda *lists: [(t, s) for t, s in pairs_once(*lists) if not torch.equal(t, s)]: (
            "A target that equals its source today still has to follow it tomorrow."
        ),
        lambda *lists: [(t.clone(), s.clone()) for t, s in pairs_once(*lists)]: (
            "An update of a copy would never reach the network."
        ),
        lambda *lists: list(
            {s.data_ptr(): (t, s) for t, s in pairs_once(*lists)}.values()
        ): "Two targets may follow one source, and each of them has to move.",
    },
)


def prepare_update(source: nn.Module, target: nn.Module, tau: float) -> Step:
    sources = [s.data for s in source.parameters()]
    targets = [t.data for t in target.parameters()]
    latest, buffers = list(source.buffers()), list(target.buffers())

    def step() -> None:
        foreach_lerp_(targets, sources, tau)
        if buffers:  # a foreach operation refuses an empty list
            foreach_copy_(buffers, latest)

    return step


def _deep_networks() -> Iterator[tuple[nn.Module, nn.Module, float]]:
    yield from _networks()
    yield _normalised(8), _normalised(8), 0.1


def _train_and_update(prepare: Callable[..., Step], source: Any, target: Any, tau: float) -> Any:
    step = prepare(source, target, tau)
    for _ in range(2):
        for tensor in _tensors(source).values():
            tensor += 1
        state = _states_after(lambda *_: step(), source, target, tau)
    return {"target": state, "source": _tensors(source) | settings(source)}


def _lists_the_tensors_each_time(source: nn.Module, target: nn.Module, tau: float) -> Step:
    return lambda: prepare_update(source, target, tau)()


def _deep_race(answer: Callable[..., Step]) -> dict[str, lab.Candidate]:
    source, start = _normalised(8, width=64), _normalised(8, width=64)
    source(torch.randn(8, 1))

    def contender(prepare: Callable[..., Step]) -> lab.Candidate:
        target = deepcopy(start)
        return lab.Candidate(prepare(source, target, TAU), result=lambda _: target.state_dict())

    return {
        "yours": contender(answer),
        "rlnb": contender(
            lambda s, t, tau: SoftUpdate(source=s, target=t, tau=tau, sync=False).step
        ),
    }


fast_update = lab.Exercise(
    prepare_update,
    _deep_networks,
    inputs=_any_networks,
    run=_train_and_update,
    prepares=True,
    rules=[lab.at_most(operations=3, allocations=0, python_calls=30)],
    mistakes={
        lambda *arguments: partial(update_with_buffers, *arguments): (
            "List the tensors once, and give each whole list to a foreach operation."
        ),
        _lists_the_tensors_each_time: "Make the lists before you return the function, not in it.",
        lambda source, *others: prepare_update(deepcopy(source), *others): (
            "The source goes on learning. Keep its own tensors, not copies."
        ),
    },
    contenders=_deep_race,
)
