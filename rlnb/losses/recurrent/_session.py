"""Make TorchRL's own loss code run its recurrent modules fast, and from the right states.

That code selects, stacks and expands the root and "next" entries in its own ways before it calls a
network, so a module cannot see which of them it has been given. The batch has to say so itself.
Where it stores no state, the state keys hold an integer placeholder, which goes wherever the
module's other inputs go: 0 for "start from zero", and n for "start from the state that root step
n − 1 leaves". The module computes that state when it is called, with the weights it has then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rlnb._internals.modules import flat_weight_names
from rlnb.losses.recurrent._kernels import RecurrentModule, State, run_rnn
from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._readers import Reader, path_of, state_keys
from rlnb.networks import core_of, fusable


class Session:
    """One call of a loss on one batch. Closing `undo` puts the batch and the modules back."""

    def __init__(
        self, batch: TensorDictBase, undo: ExitStack, unrolls: Callable[[Reader], bool]
    ) -> None:
        self._batch, self._undo, self._unrolls = batch, undo, unrolls
        self._last_state: dict[RecurrentModule, State | None] = {}
        # A module that writes its state under "next" replaces the one that a later pass over "next"
        # is to start from. That one is found again by identity, or in a copy by this key.
        self._overwritten: dict[Tensor, Tensor] = {}
        self._kept = f"_states_{id(self)}"
        undo.callback(batch.pop, ("next", self._kept), None)

    def mark_batch(self, unstored: Iterable[RecurrentModule]) -> None:
        """Bound the "next" sequences by the root's, and put in the placeholders."""
        batch = self._batch
        is_init = batch.get("is_init")
        starts = is_init.bool().reshape(*batch.shape, 1).clone()
        starts[..., 0, :] = True
        has_next = "next" in batch
        if has_next:
            marked = batch.get(("next", "is_init"), None)
            bounds = starts if marked is None else starts | marked.bool().reshape(starts.shape)
            self._lend(("next", "is_init"), bounds.reshape(is_init.shape))
        numbers = torch.arange(1, starts.numel() + 1, device=starts.device).view(starts.shape)
        for key in {key for module in unstored for key in state_keys(module)}:
            if batch.get(key, None) is None:
                self._lend(key, torch.zeros_like(numbers))
            if has_next:
                self._lend(("next", key), numbers * starts)

    def take_over(self, places: dict[RecurrentModule, list[Reader]], states: bool) -> None:
        """Answer the calls of each module, given its place in each network that holds it."""
        # All are judged first, since a module that has been taken over looks like a hooked one.
        answers = {module: self._answer(readers, states) for module, readers in places.items()}
        for module, answer in answers.items():
            own = vars(module)
            if "forward" in own:
                self._undo.callback(own.__setitem__, "forward", own["forward"])
            else:
                self._undo.callback(own.pop, "forward")
            own["forward"] = answer

    def _answer(self, readers: list[Reader], states: bool) -> TakenOver:
        module = readers[0].module
        exposed = states or any(reader.needs_last_state() for reader in readers)
        fused = fusable(module) and not exposed
        return TakenOver(self._forward, readers[0], module.forward, fused, exposed)

    def _lend(self, key: NestedKey, value: Tensor) -> None:
        batch, path = self._batch, path_of(key)
        prefixes = (path[:depth] for depth in range(1, len(path) + 1))
        created = next((prefix for prefix in prefixes if batch.get(prefix, None) is None), None)
        if created is None:
            restore = partial(batch.set, path, batch.get(path))
        else:
            restore = partial(batch.del_, created)
        batch.set(path, value)
        self._undo.callback(restore)

    @torch.compiler.disable
    def _forward(
        self,
        reader: Reader,
        stock: Callable[..., Any],
        fused: bool,
        exposed: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        module = reader.module
        if kwargs or len(args) != 1 or not isinstance(args[0], TensorDictBase) or not args[0].ndim:
            return stock(*args, **kwargs)
        tensordict, keys = args[0], state_keys(module)
        found = (tensordict.get((self._kept, key), tensordict.get(key, None)) for key in keys)
        state = tuple(self._overwritten.get(s, s) for s in found if s is not None)
        if any(not s.is_floating_point() for s in state):
            state = self._state_after_first_steps(reader, state[0])
        elif not module.recurrent_mode or 0 < len(state) < len(keys):
            return stock(tensordict)
        x = tensordict[module.in_keys[0]]
        if fused and module.recurrent_mode and module not in self._last_state and x.numel():
            core = core_of(module)
            weights = [getattr(core, name) for name in flat_weight_names(core)]
            layout = Layout.of(tensordict["is_init"], tensordict.shape[-1])
            return tensordict.set(module.out_keys[0], run_rnn(module, weights, x, layout, state))

        inputs = dict(zip(keys, state, strict=False))
        inputs.update({module.in_keys[0]: x, "is_init": tensordict["is_init"]})
        outputs = stock(TensorDict(inputs, tensordict.shape))
        if module in self._last_state:
            self._last_state[module] = tuple(outputs.get(key) for key in module.out_keys[1:])
        for key in module.out_keys[1:] if exposed else ():
            if (old := tensordict.get(key, None)) is not None:
                self._overwritten[outputs.get(key)] = old = self._overwritten.get(old, old)
                group, *rest = path_of(key)
                if group == "next" and (group, self._kept, *rest) not in tensordict:
                    tensordict.set((group, self._kept, *rest), old)
            tensordict.set(key, outputs.get(key))
        return tensordict.set(module.out_keys[0], outputs.get(module.out_keys[0]))

    def _state_after_first_steps(self, reader: Reader, placeholder: Tensor) -> State:
        """The states that a placeholder stands for: one step of the network from each o₀."""
        numbers = placeholder.reshape(-1)
        (wanted,) = numbers.nonzero(as_tuple=True)
        if not len(wanted) or not self._unrolls(reader):
            return ()
        where = torch.unravel_index(numbers[wanted] - 1, self._batch.shape)
        first = self._batch.exclude("next")[where].unsqueeze(-1)
        self._last_state[reader.module] = None
        try:
            for step in reader.chain:
                first = step(first)
        finally:
            last = self._last_state.pop(reader.module) or ()
        return tuple(
            state.new_zeros(len(numbers), *state.shape[2:])
            .index_copy(0, wanted, state.squeeze(1))
            .unflatten(0, placeholder.shape[:-1])
            for state in last
        )


class TakenOver(partial):
    """The `forward` of a module for the length of a session."""
