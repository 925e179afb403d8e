"""Running a compiled step, whose first run is checked against the kernels that it replaces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlnb.recording.passes.inductor import Fused
from rlnb.recording.program.slots import View
from rlnb.recording.runtime.calls import bind
from rlnb.recording.runtime.layout import Layout
from rlnb.recording.tape import replay

_TOLERANCE = 1e-3  # of a tensor's largest value: far more than rounding, in single precision


class CheckedFused:
    """If the two disagree, `is_wrong` is set, and the kernels run from then on."""

    def __init__(self, step: Fused, layout: Layout) -> None:
        self._step, self._layout, self.is_wrong = step, layout, False
        self._tensors = list(map(layout, step.operands))
        self._is_checked = False

    def __call__(self) -> None:
        if self._is_checked and not self.is_wrong:
            self._step(*self._tensors)
            return
        expected = self._by_kernels()
        if not self.is_wrong:
            self._step(*self._tensors)
            self.is_wrong = not all(_is_close(*pair) for pair in expected)
            self._is_checked = True
        for tensor, value in expected if self.is_wrong else ():
            tensor.copy_(value)

    def _by_kernels(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that the step writes, and what the kernels make of a copy of it."""
        pairs = dict(zip((view.slot for view in self._step.operands), self._tensors, strict=True))
        memory = {slot: tensor.clone() for slot, tensor in pairs.items()}

        def resolve(view: View) -> Tensor:
            if view.slot not in memory:
                slot = self._layout.slots[view.slot]
                memory[view.slot] = torch.empty(slot.nbytes, dtype=torch.uint8, device=slot.device)
            return view.on(memory[view.slot].untyped_storage())

        calls: list[Callable[[], Any]] = [bind(kernel, resolve) for kernel in self._step.kernels]
        replay(calls)
        return [(pairs[slot], memory[slot]) for slot in self._step.writes]


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if not actual.is_floating_point():
        return torch.equal(actual, expected)
    # A sum that cancels, such as the mean of normalized advantages, is all rounding.
    scale = max(1e-2, expected.nan_to_num(0, 0, 0).abs().max().item())
    tolerance = max(_TOLERANCE, 16 * torch.finfo(actual.dtype).eps)
    return torch.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
