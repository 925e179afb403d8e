"""A member's own random numbers, so that it draws in a stack what it would draw alone."""

import random
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import numpy as np
import torch


class Stream:
    """The states of the global generators, as they were when this was made.

    Kernels that take a generator are given `generator`. For other code they are swapped in.
    """

    _bits: Any  # NumPy's bit generator

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        self.generator, self.devices = torch.Generator("cpu"), list(devices)
        self.save()

    def detached(self) -> "Stream":
        """This stream, with a NumPy generator that is no longer the global one."""
        self._bits = deepcopy(self._bits)
        return self

    def save(self) -> None:
        self.generator.set_state(torch.default_generator.get_state())
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        self._bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._on_devices = [torch.get_device_module(d).get_rng_state(d) for d in self.devices]

    def restore(self) -> None:
        torch.default_generator.set_state(self.generator.get_state())
        random.setstate(self._python)
        # This is many times quicker than setting its state.
        np.random.set_bit_generator(self._bits)  # type: ignore[attr-defined]
        if self._numpy["has_gauss"]:  # the second of a pair of normals, which that has dropped
            np.random.set_state(self._numpy)
        for device, state in zip(self.devices, self._on_devices, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def call(self, function: Callable[[], Any]) -> Any:
        """Call `function` with these states swapped in."""
        outer = Stream(self.devices)
        self.restore()
        try:
            return function()
        finally:
            self.save()
            outer.restore()

    def get_state(self) -> list[torch.Tensor]:
        """The states on the devices, for a replay that may be undone."""
        return self._on_devices

    def set_state(self, states: list[torch.Tensor]) -> None:
        self._on_devices = states

    def is_like(self, other: "Stream") -> bool:
        ours, theirs = self._numpy["state"], other._numpy["state"]
        return (
            self._python == other._python
            and all(np.array_equal(ours[key], theirs[key]) for key in ours)
            and torch.equal(self.generator.get_state(), other.generator.get_state())
        )
