"""The exercises of lesson 13."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlnb import lab
from rlnb.lessons.case_study import Weights


def parted(expected: Weights, actual: Weights, tolerance: float) -> list[str]:
    def agrees(name: str) -> bool:
        if name not in actual or actual[name].shape != expected[name].shape:
            return False
        return bool(((actual[name] - expected[name]).abs() <= tolerance).all())  # NaN is not <=

    return [name for name in expected if not agrees(name)]


def _parted_cases() -> Iterator[tuple[Weights, Weights, float]]:
    stock = {"actor": torch.tensor([1.0, 1.0]), "target": torch.tensor([3.0, 4.0])}
    for target in ([3.0, 4.0], [3.0, 5.0], [3.0, 4.25], [3.0, 3.0], [3.0, math.nan]):
        yield stock, stock | {"target": torch.tensor(target)}, 0.25
    yield stock, {name: tensor + 0.125 for name, tensor in stock.items()}, 0.0
    yield stock, {"actor": stock["actor"]}, 0.25
    yield stock, stock | {"actor": torch.tensor([1.0])}, 0.25


def _by_largest_gap(expected: Weights, actual: Weights, tolerance: float) -> list[str]:
    return [name for name in expected if (actual[name] - expected[name]).abs().max() > tolerance]


def _by_allclose(expected: Weights, actual: Weights, tolerance: float) -> list[str]:
    close = partial(torch.allclose, rtol=0, atol=tolerance)
    return [key for key in expected if key not in actual or not close(actual[key], expected[key])]


def _any_runs(draw: lab.Draw) -> tuple[Weights, Weights, float]:
    """Each tensor is off by up to the tolerance everywhere, and perhaps by more in one place."""
    expected, actual, tolerance = {}, {}, draw.choice(0.25, 1.0, 0.0)
    for name in draw.some(["target", "critic", "actor"], fewest=1):
        shape = [draw.length(), *draw.shape(most=1)][: draw.choice(2, 2, 0)]
        expected[name] = draw.tensor(*shape) * draw.choice(1, 2**16)
        actual[name] = expected[name] + tolerance * torch.randint(-1, 2, shape)
        gap = draw.choice(0, tolerance + 0.25, -tolerance - 0.25, math.nan, math.inf)
        place = tuple(draw.integer(0, size - 1) for size in shape)
        actual[name][place] = expected[name][place] + gap
        if not math.isfinite(gap) and draw.flag():  # both runs blew up
            expected[name][place] = gap
        if fault := draw.choice("", "", "", "missing", "shape"):
            tensor = actual.pop(name)
            actual |= {name: tensor[None]} if fault == "shape" else {f"old {name}": tensor}
    if draw.flag():
        expected["unused"], actual["unused"] = torch.empty(2, 0)
    return expected, dict(draw.shuffled(actual.items())), tolerance


parted_exercise = lab.Exercise(
    parted,
    _parted_cases,
    inputs=_any_runs,
    unchanged=["expected", "actual"],
    mistakes={
        _by_largest_gap: "NaN > tolerance is False, so a run that blew up would pass.",
        _by_allclose: "Tensors of two shapes broadcast, and may then look equal.",
        lambda *case: sorted(parted(*case)): "Keep the order of `expected`.",
    },
)


def runs_to_repay(seconds: float, gain: float, set_up: float, effort: float) -> int | None:
    saved = seconds - seconds / gain - set_up
    return math.ceil(effort / saved) if saved > 0 else None


def _repay_cases() -> Iterator[tuple[float, float, float, float]]:
    yield from [(100, 2, 0, 500), (100, 4, 0, 500), (100, 2, 10, 500), (3600, 1.25, 40, 600)]
    yield from [(60, 2, 40, 600), (60, 2, 30, 600), (100, 0.8, 0, 60)]


def _set_up_once(seconds: float, gain: float, set_up: float, effort: float) -> int | None:
    return runs_to_repay(seconds, gain, 0, effort + set_up)


def _gain_as_a_saving(seconds: float, gain: float, set_up: float, effort: float) -> int | None:
    saved = seconds * (gain - 1) - set_up
    return math.ceil(effort / saved) if saved > 0 else None


def _any_costs(draw: lab.Draw) -> tuple[float, float, float, float]:
    gain = draw.choice(2, 4, 8, 1, 0.5)  # which divide exactly
    seconds, set_up = draw.length() / 2, draw.integer(0, 8) / 8
    # Whether a change that costs nothing and saves nothing is repaid is a matter of taste.
    least = 0 if runs_to_repay(seconds, gain, set_up, 1) else 1
    return seconds, gain, set_up, draw.choice(draw.length(), draw.length(), least)


repay_exercise = lab.Exercise(
    runs_to_repay,
    _repay_cases,
    inputs=_any_costs,
    mistakes={
        _set_up_once: "Every run pays the set-up again.",
        _gain_as_a_saving: "Twice as fast saves half of the time, not all of it.",
    },
)


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    # One call takes the norms of the whole list, as one call updated all the targets in lesson 1.
    return torch.nn.utils.get_total_norm(gradients)


def _one_by_one(gradients: list[Tensor]) -> Tensor:
    return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()


def _gradients(layers: int, width: int) -> list[Tensor]:
    return [torch.randn(shape) for _ in range(layers) for shape in [(width, width), (width,)]]


def _any_gradients(draw: lab.Draw) -> tuple[list[Tensor]]:
    gradients = [draw.tensor(*draw.shape(0, 3)) for _ in range(draw.length(20))]
    return (gradients + draw.some(gradients, most=1),)  # a tied weight's may be listed twice


def _norm_race(answer: Callable[..., Tensor]) -> dict[str, Any]:
    gradients = _gradients(12, 64)
    ways = {"naive": _one_by_one, "yours": answer, "rlnb's solution": gradient_norm}
    return {name: partial(way, gradients) for name, way in ways.items()}


norm_exercise = lab.Exercise(
    gradient_norm,
    lambda: ((_gradients(layers, 2),) for layers in (1, 2, 12)),
    inputs=_any_gradients,
    unchanged=["gradients"],
    rules=[lab.at_most(operations=8), lab.without("numpy", "tolist")],
    mistakes={
        _one_by_one: "That is two operations for each tensor. Which calls take a whole list?",
        lambda gradients: sum(gradient.norm() for gradient in gradients): (
            "Norms do not add. Their squares do."
        ),
    },
    contenders=_norm_race,
)
