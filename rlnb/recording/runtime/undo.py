"""Putting everything back when a replay fails a check, so that the function can run instead."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlnb._internals.tensors import foreach_copy_
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Role, without_repeats
from rlnb.recording.runtime.inputs import Copies
from rlnb.recording.runtime.layout import Layout


def point_of_no_return(program: Program) -> int:
    """The first step after the last check that changes anything outside the tape's memory.

    In a function that catches errors, every kernel is a check that it does not raise.
    """
    steps, state = list(enumerate(program.steps)), program.having(Role.STATE)
    kernels = [(n, step) for n, step in steps if not isinstance(step, Handover)]
    checks = [
        n for n, step in kernels if program.catches_errors or getattr(step, "is_check", False)
    ]
    later = steps[max(checks, default=-1) + 1 :]
    return next(n for n, step in later if isinstance(step, Handover) or step.writes & state)


class Undo:
    """Saves what the first `count` steps change. That is usually nothing, or a generator alone."""

    def __init__(self, program: Program, count: int, layout: Layout) -> None:
        steps, state = program.steps[:count], program.having(Role.STATE)
        handovers = [step for step in steps if isinstance(step, Handover)]
        kernels = [step for step in steps if not isinstance(step, Handover)]
        edited = {view: None for step in kernels for view in step.edited if view.slot in state}
        self._weights = [without_repeats(layout(view)) for view in edited]
        self._backups = [torch.empty_like(weight) for weight in self._weights]
        written = {slot for step in kernels for slot in step.writes} if handovers else set()
        self._inputs = Copies(program, written, layout)
        self._places = [layout(place) for each in handovers for place, _ in each.stores]
        self._calls = [layout(call) for each in handovers for call in each.calls]
        random = [step for step in kernels if isinstance(step, Kernel) and step.is_random]
        self._generators = list(dict(_generator_of(each, layout) for each in random).values())
        self._saves_more = bool(self._weights or handovers)

    def save(self, inputs: list[Any]) -> list[Callable[[], Any]]:
        """Calls that together restore the present state."""
        restorers: list[Callable[[], Any]] = [
            partial(set_state, get_state()) for get_state, set_state in self._generators
        ]
        if self._saves_more:
            given = self._inputs.chosen(inputs)
            _copy(self._backups, self._weights)
            saved = self._backups + [tensor.clone() for tensor in given]
            restorers += [partial(place.set, place.get()) for place in self._places]
            restorers += [call.save() for call in self._calls]
            restorers.append(partial(_copy, self._weights + given, saved))
        return restorers


@torch.inference_mode()
def _copy(tensors: list[Tensor], values: list[Tensor]) -> None:
    if tensors:
        foreach_copy_(tensors, values)


def _generator_of(kernel: Kernel, layout: Layout) -> tuple[Any, tuple[Any, Any]]:
    """A name for the generator that `kernel` draws from, and how to get and set its state."""
    given = kernel.named.get("generator")
    device = layout.slots[min(kernel.writes)].device if kernel.writes else torch.device("cpu")
    if kernel.stream and not given:
        stream = layout(kernel.stream)
        source = stream.generator if device.type == "cpu" else stream
        return source, (source.get_state, source.set_state)
    if given or device.type == "cpu":
        generator = layout(given) if given else torch.default_generator
        return generator, (generator.get_state, generator.set_state)
    module = torch.get_device_module(device)
    return device, (
        partial(module.get_rng_state, device),
        partial(module.set_rng_state, device=device),
    )
