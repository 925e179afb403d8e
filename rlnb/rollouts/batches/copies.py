"""Copies of a step that later steps cannot change.

An env may write its next state into the tensor that it returned a step ago, or into the one that
it was just given. A record that holds those tensors then shows the last state at every step. So
each tensor is copied once, and nothing but the record ever sees the copy.
"""

from math import nan
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlnb._internals.containers import entries_of, is_plain_stack, new_like, new_stack_like
from rlnb._internals.tensors import edit_count

# id(original) -> (its copy, its count of writes when copied, the original).
# An unknown count is NaN, which equals nothing, so such a tensor is copied again.
# Holding the original keeps its id from being given to another object.
Copies = dict[int, tuple[Any, float, Any]]


def save_inputs(data: Any, inputs: Copies, earlier: Copies) -> None:
    """Copy what the env is about to be given into ``inputs``, before it can change it.

    Most of it is the last step's outcome, whose ``earlier`` copy serves unless the policy has
    written to the original.
    """
    if type(data) is TensorDict:
        for key, value in entries_of(data).items():
            if type(value) is Tensor:
                known = earlier.get(id(value))
                if known is None or known[1] != edit_count(value, nan):
                    known = value.clone(), 0, value
                inputs[id(value)] = known
            elif key != "next":
                save_inputs(value, inputs, earlier)
    elif is_plain_stack(data):
        for member in data.tensordicts:
            save_inputs(member, inputs, earlier)
    else:
        inputs[id(data)] = data.clone(), 0, data


def snapshot(data: Any, copies: Copies, outcomes: Copies) -> Any:
    """A deep copy of ``data``. It takes what it can from ``copies``, and adds the rest to them.

    Under "next" the tensor that went in may be back with new contents, so ``outcomes`` serve there.
    """
    if type(data) is TensorDict:
        entries = {}
        for key, value in entries_of(data).items():
            if type(value) is not Tensor:
                entries[key] = snapshot(value, outcomes if key == "next" else copies, outcomes)
                continue
            known = copies.get(id(value))
            if known is None:
                known = copies[id(value)] = value.clone(), edit_count(value, nan), value
            entries[key] = known[0]
        return new_like(data, entries)
    if is_plain_stack(data):
        return new_stack_like(data, [snapshot(each, copies, outcomes) for each in data.tensordicts])
    # A container that is not walked here and has gained "next" must be copied again.
    if id(data) in copies and not (isinstance(data, TensorDictBase) and "next" in data):
        return copies[id(data)][0]
    return data.clone()


class Copier:
    """Makes the rows of a record, copying each tensor once.

    Args:
        done_keys: the env's flags. One that is unset needs no copy: all rows share a blank.
        constant: a flag that is known to be unset.
        is_watched: whether other code, such as a callback, is handed the rows.
    """

    def __init__(self, done_keys: list[Any], constant: Tensor | None, is_watched: bool) -> None:
        self.done_keys, self.constant, self.is_watched = done_keys, constant, is_watched
        self.has_flat_flags = all(type(key) is str for key in done_keys)
        self.blanks: dict[Any, Tensor] = {}
        self.outcomes: Copies = {}  # the copies of the last step's outcome

    def forget(self) -> None:
        """Other code is about to run, and may change the last outcome unseen."""
        self.outcomes = {}

    def save(self, data: TensorDictBase) -> Copies:
        """Copy the input of a step, before the env can change it."""
        inputs: Copies = {}
        save_inputs(data, inputs, self.outcomes)
        return inputs

    def row(self, stepped: TensorDictBase, inputs: Copies) -> tuple[TensorDictBase, bool]:
        """The row for ``stepped``, whose ``inputs`` were saved, and whether any flag is set."""
        outcomes: Copies = {}
        outcome = entries_of(stepped)["next"] if type(stepped) is TensorDict else stepped["next"]
        is_flat, ended = self.has_flat_flags and type(outcome) is TensorDict, False
        for key in self.done_keys:
            flag = entries_of(outcome).get(key) if is_flat else outcome.get(key, None)
            if flag is None or id(flag) in outcomes:
                continue
            blank = flag if flag is self.constant else self.blanks.get(key)
            if blank is not flag and (blank is None or not flag.equal(blank)):
                if flag.any():
                    ended = True
                    continue
                blank = self.blanks[key] = flag.clone()
            if not self.is_watched and flag.dtype is torch.bool:
                outcomes[id(flag)] = blank, edit_count(flag, nan), flag
        row = snapshot(stepped, inputs, outcomes)
        self.outcomes = {} if self.is_watched else outcomes
        return row, ended


def deep_copy(data: Any) -> Any:
    """``data.clone()``, without its checks."""
    if type(data) is not TensorDict:
        return data.clone()
    entries = entries_of(data).items()
    return new_like(data, {k: v.clone() if type(v) is Tensor else deep_copy(v) for k, v in entries})
