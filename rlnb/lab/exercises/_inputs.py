"""Generated inputs for an exercise, and shrinking one that an answer fails on.

An input is a function of a list of small integers, its *choices*, and 0 is always the plainest
choice. So lowering the choices shrinks any input, whatever it is made of. The idea is that of
Hypothesis. That library also draws on constants that it finds in the imported modules, so a verdict
from it would change with what else the notebook has run.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

Item = TypeVar("Item")
Module = TypeVar("Module", bound=nn.Module)

_MOST_SHRINKING_TRIALS = 120


class Draw:
    """Makes the parts of one input: at random, or by following the `choices` of an earlier one."""

    def __init__(self, seed: int, choices: Sequence[int] | None = None) -> None:
        self.choices: list[int] = []
        self._random = random.Random(seed)
        self._given = None if choices is None else iter(choices)

    def integer(self, low: int, high: int) -> int:
        """Both ends are included, and it shrinks toward `low`."""
        span = high - low
        choice = self._random.randint(0, span) if self._given is None else next(self._given, 0)
        self.choices.append(min(choice, span))
        return low + self.choices[-1]

    def choice(self, *options: Item) -> Item:
        """Put the plainest option first."""
        return options[self.integer(0, len(options) - 1)]

    def flag(self) -> bool:
        return self.choice(False, True)

    def length(self, longest: int = 1000) -> int:
        """Short more often than not."""
        return self.integer(1, self.choice(min(6, longest), min(40, longest), longest))

    def shape(self, fewest: int = 0, most: int = 2) -> list[int]:
        """Between `fewest` and `most` small dimensions."""
        return [self.integer(1, 4) for _ in range(self.integer(fewest, most))]

    def shuffled(self, items: Iterable[Item]) -> list[Item]:
        left = list(items)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in range(len(left))]

    def some(self, items: Iterable[Item], fewest: int = 0, most: int | None = None) -> list[Item]:
        """A subset, in any order."""
        left = list(items)
        count = self.integer(fewest, len(left) if most is None else min(most, len(left)))
        return [left.pop(self.integer(0, len(left) - 1)) for _ in range(count)]

    def tensor(self, *shape: int) -> Tensor:
        """Floats of mixed signs or of one, often zero.

        All are multiples of 1/8, so that a long sum is the same in whichever order it is added.
        """
        whole, eighths = torch.randint(-3, 4, shape), (8 * torch.randn(shape)).round() / 8
        sparse = whole * (torch.rand(shape) < 0.2)
        values = self.choice(whole, eighths, -1 - eighths.abs(), 1 + eighths.abs(), sparse)
        return self.laid_out(values.to(torch.get_default_dtype()))

    def flags(self, *shape: int) -> Tensor:
        return self.laid_out(torch.rand(shape) < self.choice(0.3, 0.05, 0.7, 0.0, 1.0))

    def stored(self, *shape: int) -> Tensor:
        """What a buffer may hold: floats, pixels, or counts that no float32 represents."""
        pixels = torch.randint(256, shape, dtype=torch.uint8)
        return self.laid_out(self.choice(torch.randn(shape), pixels, 2**40 + pixels.long()))

    def laid_out(self, values: Tensor) -> Tensor:
        """A copy in the middle of a larger storage, and sometimes not contiguous."""
        memory = values.new_full((1 + values.numel(),), 7)[1:]
        if values.ndim > 1 and self.choice(False, False, True):
            backward = tuple(reversed(range(values.ndim)))
            return memory.view(values.shape[::-1]).permute(backward).copy_(values)
        return memory.view(values.shape).copy_(values)

    def trained(self, module: Module) -> Module:
        """Move every weight and buffer away from its initial value, as training would."""
        for tensor in [*module.parameters(), *module.buffers()]:
            change = (
                torch.rand(tensor.shape) / 2
                if tensor.is_floating_point()
                else torch.randint(1, 9, tensor.shape)
            )
            tensor.data.add_(change)
        return module


def in_any_precision(inputs: Callable[[Draw], Item], draw: Draw) -> Item:
    """`inputs(draw)`, with all its floats and layers sometimes in float64."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(draw.choice(usual, usual, usual, torch.float64))
    try:
        return inputs(draw)
    finally:
        torch.set_default_dtype(usual)


def shrink(choices: list[int], still_fails: Callable[[list[int]], list[int] | None]) -> list[int]:
    """The lowest choices found on which an answer fails.

    `still_fails` tries some choices. If the answer fails, it returns those that the input used.
    """
    place, improved, trials = 0, False, 0
    while place < len(choices) and trials < _MOST_SHRINKING_TRIALS:
        for lower in _lower(choices[place]):
            trials += 1
            if used := still_fails([*choices[:place], lower, *choices[place + 1 :]]):
                choices, improved = used, True
                break
        else:
            place += 1
        if place >= len(choices) and improved:  # a later choice may have freed an earlier one
            place, improved = 0, False
    return choices


def _lower(choice: int) -> Iterator[int]:
    return (n for n in sorted({0, 1, 2, choice // 2, choice * 7 // 8}) if n < choice)
