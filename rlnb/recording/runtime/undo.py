"""Putting everything back when a replay fails a check, so that the function can run instead."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Step
from rlnb.recording.program.slots import View, leaves, without_repeats
from rlnb.recording.runtime.layout import Layout
from rlnb.recording.tracing.eager_calls import save_state


def point_of_no_return(program: Sequence[Any]) -> int:
    """The first step after the last check that changes anything outside the tape's memory."""
    checks = [n for n, step in enumerate(program) if isinstance(step, Step) and step.is_check]
    return next(
        position
        for position, step in enumerate(program)
        if position > max(checks, default=-1)
        and (isinstance(step, Handover) or any(b.storage is not None for b in step.writes))
    )


class Undo:
    """Saves what `steps` change. That is usually nothing, or the random generator alone."""

    def __init__(self, steps: Sequence[Any], inputs: list[View], layout: Layout) -> None:
        kernels = [step for step in steps if not isinstance(step, Handover)]
        handovers = [step for step in steps if isinstance(step, Handover)]
        edited = {v: None for step in kernels for v in step.edited if v.block.storage is not None}
        self._weights = [without_repeats(layout.tensor_of(view)) for view in edited]
        written = {block for handover in handovers for block in handover.written_inputs}
        self._inputs = [n for n, view in enumerate(inputs) if view.block in written]
        self._places = list({entry.place: None for each in handovers for entry in each.stores})
        self._owners = [each.live.owner for each in handovers if each.live]
        random = [step for step in kernels if isinstance(step, Step) and step.is_random]
        self._generators = list(dict(map(_generator_of, random)).values())

    def save(self, inputs: list[Tensor]) -> list[Callable[[], Any]]:
        """Calls that together restore the present state."""
        restorers: list[Callable[[], Any]] = [
            partial(set_state, get_state()) for get_state, set_state in self._generators
        ]
        if self._weights or self._inputs or self._places or self._owners:
            tensors = self._weights + [without_repeats(inputs[n]) for n in self._inputs]
            restorers += [partial(_write, tensor, tensor.clone()) for tensor in tensors]
            restorers += [partial(place.set, place.get()) for place in self._places]
            restorers += map(save_state, self._owners)
        return restorers


@torch.inference_mode()
def _write(tensor: Tensor, values: Tensor) -> None:
    tensor.copy_(values)


def _generator_of(step: Step) -> tuple[Any, tuple[Any, Any]]:
    """A name for the generator that `step` draws from, and how to get and set its state."""
    given = [x for x in leaves((step.args, step.kwargs)) if isinstance(x, torch.Generator)]
    device = next(iter(step.writes)).device if step.writes else torch.device("cpu")
    if given or device.type == "cpu":
        generator = given[0] if given else torch.default_generator
        return generator, (generator.get_state, generator.set_state)
    module = torch.get_device_module(device)
    return device, (
        partial(module.get_rng_state, device),
        partial(module.set_rng_state, device=device),
    )
