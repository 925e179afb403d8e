"""The exercises of lesson 4."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from rlnb import lab
from rlnb.benchmarks.subsequence import chain
from rlnb.lab.exercises import settings
from rlnb.lessons.subsequence import Line
from rlnb.subsequence import select_subsequence

Values = dict[str, Tensor]
Runner = Callable[[Values], Tensor]


def live_modules(lines: list[Line], wanted: list[str]) -> list[int]:
    needed, kept = set(wanted), []
    for index, (reads, writes) in reversed(list(enumerate(lines))):
        if needed & set(writes):
            kept.append(index)
            needed = (needed - set(writes)) | set(reads)  # subtract first: x → x still needs x
    return kept[::-1]


def _live_cases() -> Iterator[tuple[list[Line], list[str]]]:
    yield [(["a"], ["b"]), (["b"], ["c"]), (["a"], ["d"])], ["c"]
    yield [(["a"], ["y"]), (["b"], ["y"])], ["y"]
    yield [(["x"], ["h"]), (["h"], ["h"])], ["h"]
    yield [(["a"], ["b"]), (["a"], ["c"]), (["a"], ["d"])], ["b", "d"]
    yield [(["a"], ["b"]), (["a"], ["c", "d"]), (["b", "d"], ["e"])], ["e"]


def _backward_with(needs: Callable[..., set[str]], lines: list[Line], wanted: list[str]) -> Any:
    needed, kept = set(wanted), []
    for index, (reads, writes) in reversed(list(enumerate(lines))):
        if needed & set(writes):
            kept.append(index)
            needed = needs(needed, set(reads), set(writes))
    return kept[::-1]


def _first_keys(lines: list[Line]) -> list[Line]:
    return [(reads[:1], writes[:1]) for reads, writes in lines]


_SEVERAL_KEYS = "A module may read several keys, and write several."


def _any_lines(draw: lab.Draw) -> tuple[list[Line], list[str]]:
    keys = ["a", "b", "c", "ab", "obs"]
    lines = [(draw.some(keys, 0, 3), draw.some(keys, 1, 2)) for _ in range(draw.length(20))]
    return lines, draw.some(keys, most=3)


live_exercise = lab.Exercise(
    live_modules,
    _live_cases,
    inputs=_any_lines,
    trials=150,
    unchanged=["lines", "wanted"],
    mistakes={
        lambda *case: _backward_with(lambda needed, reads, _: needed | reads, *case): (
            "Once a kept module writes a key, its older value is no longer needed."
        ),
        lambda *case: _backward_with(lambda needed, r, w: (needed | r) - w, *case): (
            "Remove what a module writes before you add what it reads."
        ),
        lambda lines, wanted: live_modules(lines, wanted[:1]): "Several keys may be wanted.",
        lambda lines, wanted: live_modules(_first_keys(lines), wanted): _SEVERAL_KEYS,
        lambda *case: live_modules(*case)[::-1]: "Return the indices in rising order.",
    },
)


def affected_modules(lines: list[Line], changed: list[str]) -> list[int]:
    dirty, affected = set(changed), []
    for index, (reads, writes) in enumerate(lines):
        if dirty & set(reads):
            affected.append(index)
            dirty |= set(writes)
        else:
            dirty -= set(writes)  # overwritten by a value that has not changed
    return affected


def _rerun_cases() -> Iterator[tuple[list[Line], list[str]]]:
    yield [(["x"], ["h"]), (["h", "goal"], ["y"]), (["y"], ["z"]), (["h"], ["v"])], ["goal"]
    yield [(["a"], ["y"]), (["b"], ["y"]), (["y"], ["z"])], ["a"]
    yield [(["a"], ["x"]), (["b"], ["y"]), (["c"], ["z"])], ["a", "c"]


def _never_cleans(lines: list[Line], changed: list[str]) -> list[int]:
    dirty, affected = set(changed), []
    for index, (reads, writes) in enumerate(lines):
        if dirty & set(reads):
            affected.append(index)
            dirty |= set(writes)
    return affected


rerun_exercise = lab.Exercise(
    affected_modules,
    _rerun_cases,
    inputs=_any_lines,
    trials=150,
    unchanged=["lines", "changed"],
    mistakes={
        lambda lines, changed: [i for i, line in enumerate(lines) if {*line[0]} & {*changed}]: (
            "What an affected module writes has changed too."
        ),
        _never_cleans: "A key that an unaffected module overwrites is no longer changed.",
        lambda lines, changed: affected_modules(lines, changed[:1]): "Several keys may change.",
        lambda lines, changed: affected_modules(_first_keys(lines), changed): _SEVERAL_KEYS,
    },
)


def frozen_part(model: TensorDictSequential, key: str) -> TensorDictSequential:
    # Select first, to copy less. Copy before freezing, or the parent would freeze too.
    return deepcopy(select_subsequence(model, out_keys=[key])).requires_grad_(False)


def _two_heads() -> TensorDictSequential:
    """The modules that a key needs are not neighbours here, and "h1" is written twice."""
    return TensorDictSequential(
        TensorDictModule(nn.Linear(2, 2), ["h0"], ["h1"]),
        TensorDictModule(nn.Linear(2, 2), ["h1"], ["action"]),
        TensorDictModule(torch.mul, ["h1", "h0"], ["h1"]),
        TensorDictModule(nn.Linear(2, 1), ["h1"], ["value"]),
    )


def _target_cases() -> Iterator[tuple[TensorDictSequential, str]]:
    for modules, key in [(2, "h1"), (4, "h2"), (4, "h4")]:
        yield chain(modules, width=2), key
    for key in ("action", "value", "h1"):
        yield _two_heads(), key


def _before_training(function: Callable[..., Any], model: TensorDictSequential, key: str) -> Any:
    """Call it while the model has other weights than it will have afterwards."""
    weights = [parameter.detach().neg_() for parameter in model.parameters()]
    result = function(model, key)
    for weight in weights:
        weight.neg_()
    return result


def _run_target(function: Callable[..., Any], model: TensorDictSequential, key: str) -> Any:
    _before_training(function, model, key)  # a target is renewed from time to time
    part = function(model, key)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    ones = next(model.parameters()).new_ones(2)
    return {
        "the number of weights": sum(p.numel() for p in part.parameters()),
        "it is frozen": not any(p.requires_grad for p in part.parameters()),
        "the model": settings(model),
        "its output once the model has changed": part(TensorDict(h0=ones))[key],
    }


def _up_to_the_last_writer(model: TensorDictSequential, key: str) -> TensorDictSequential:
    last = max(index for index, module in enumerate(model.module) if key in module.out_keys)
    return deepcopy(model[: last + 1]).requires_grad_(False)


def _any_model(draw: lab.Draw) -> tuple[TensorDictSequential, str]:
    """Layers that read what earlier ones wrote, and often write the same key again."""
    written, modules = ["h0"], []
    for _ in range(draw.integer(1, 6)):
        layer, inputs = draw.choice(
            (nn.Linear(2, 2), 1), (nn.Bilinear(2, 2, 2), 2), (nn.PReLU(), 1)
        )
        reads = [draw.choice(*written) for _ in range(inputs)]
        written.append(draw.choice("h1", "h2", "value", "h0"))
        modules.append(TensorDictModule(layer, reads, written[-1:]))
    draw.choice(*modules).requires_grad_(not draw.flag())
    return TensorDictSequential(modules), draw.choice(*written[1:])


target_exercise = lab.Exercise(
    frozen_part,
    _target_cases,
    inputs=_any_model,
    trials=25,
    run=_run_target,
    mistakes={
        lambda model, key: select_subsequence(model, out_keys=[key]).requires_grad_(False): (
            "A selection holds its parent's own modules. Copy it before you freeze it."
        ),
        lambda model, key: deepcopy(model).requires_grad_(False): "Copy only what the key needs.",
        lambda model, key: frozen_part(model, key).requires_grad_(): "Freeze the copy.",
        _up_to_the_last_writer: "A slice keeps modules that the key does not need. Select them.",
    },
)


def prepare_run(model: TensorDictSequential, key: str) -> Runner:
    part = select_subsequence(model, out_keys=[key])
    steps = [(member.module, member.in_keys, member.out_keys[0]) for member in part.module]

    def run(values: Values) -> Tensor:
        values = dict(values)
        for layer, reads, write in steps:
            values[write] = layer(*[values[name] for name in reads])
        return values[key]

    return run


def _run_cases() -> Iterator[tuple[TensorDictSequential, str, Values]]:
    for model, key in [*_target_cases(), (chain(32, width=2), "h16")]:
        yield model, key, {"h0": torch.randn(2, requires_grad=True)}


def _any_run(draw: lab.Draw) -> tuple[TensorDictSequential, str, Values]:
    return *_any_model(draw), {"h0": draw.tensor(*draw.shape(), 2).requires_grad_()}


def _prepare_and_run(prepare: Callable[..., Runner], model: Any, key: str, values: Values) -> Any:
    run = _before_training(prepare, model, key)
    return {"the first call": run(values), "a call on -h0": run({"h0": -values["h0"]})}


def _needed(model: TensorDictSequential, key: str) -> int:
    return len(select_subsequence(model, out_keys=[key]))


def _through(model: TensorDictSequential, key: str) -> Runner:
    return lambda values: model(TensorDict(values))[key]


def _half_a_chain(answer: Callable[..., Runner]) -> dict[str, Any]:
    model, values = chain(64), {"h0": torch.randn(32, 16)}
    runners = {
        "yours": answer(model, "h32"),
        "rlnb": _through(select_subsequence(model, out_keys=["h32"]), "h32"),
    }
    return {name: partial(run, values) for name, run in runners.items()}


speed_exercise = lab.Exercise(
    prepare_run,
    _run_cases,
    inputs=_any_run,
    trials=25,
    run=_prepare_and_run,
    prepares=True,
    gradients=True,
    unchanged=["model", "values"],
    rules=[
        lab.at_most(
            operations=lambda model, key, _: 4 * _needed(model, key),
            python_calls=lambda model, key, _: 12 * _needed(model, key),
        )
    ],
    mistakes={
        _through: "Leave out the modules that the key does not need.",
        lambda model, key: _through(model.select_subsequence(out_keys=[key]), key): (
            "The wrappers cost more than the layers. Call each member's `.module` yourself."
        ),
        lambda model, key: lambda values: prepare_run(model, key)(values): (
            "Select once, before you return the function."
        ),
        lambda model, key: prepare_run(deepcopy(model), key): (
            "A copy is not trained with the model. Use the model's own layers."
        ),
    },
    contenders=_half_a_chain,
)
