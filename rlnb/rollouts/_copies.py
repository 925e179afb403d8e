"""Copies of a step that later steps cannot change.

An env may write its next state into the tensor that it returned a step ago, or into the one that
it was just given. A record that holds those tensors then shows the last state at every step. So
each tensor is copied once, and nothing but the record ever sees the copy.
"""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlnb._internals.containers import entries_of, is_plain_stack, new_like, new_stack_like
from rlnb._internals.rollouts import version_of

# id(original) -> (its copy, its count of writes when copied, the original).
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
                if known is None or known[1] != version_of(value):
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
                known = copies[id(value)] = value.clone(), version_of(value), value
            entries[key] = known[0]
        return new_like(data, entries)
    if is_plain_stack(data):
        return new_stack_like(data, [snapshot(each, copies, outcomes) for each in data.tensordicts])
    # A container that is not walked here and has gained "next" must be copied again.
    if id(data) in copies and not (isinstance(data, TensorDictBase) and "next" in data):
        return copies[id(data)][0]
    return data.clone()


def deep_copy(data: Any) -> Any:
    """``data.clone()``, without its checks."""
    if type(data) is not TensorDict:
        return data.clone()
    entries = entries_of(data).items()
    return new_like(data, {key: deep_copy(value) for key, value in entries})
