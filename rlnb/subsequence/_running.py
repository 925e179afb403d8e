"""Running a sequence without the plumbing around each member.

Every ``TensorDictModule`` call asks again whether it was given tensors or a TensorDict, whether
``skip_existing`` is on, and how its keys are spelt. Around a small layer that takes as long as
the layer. Here the questions are asked once a call, and only the checks on the data remain.
"""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential, skip_existing
from torch import Tensor
from torchrl.modules import Actor, SafeModule, ValueOperator

from rlnb._internals import subsequence as private
from rlnb._internals.containers import entries_of
from rlnb._internals.rollouts import has_global_hooks

# These exact types only fetch tensors, call a function and store what it returns.
_WRAPPERS = frozenset({TensorDictModule, SafeModule, Actor, ValueOperator})


def can_run_directly(sequence: TensorDictSequential, data: Any) -> bool:
    return (
        type(data) is TensorDict
        and sequence.inplace is None
        and not private.hides_outputs(sequence)
        and not skip_existing()
        and not has_global_hooks()
    )


def run_directly(sequence: TensorDictSequential, data: TensorDictBase) -> TensorDictBase:
    for name, module in private.members_of(sequence).items():
        try:
            if not shortcut(module, data):
                data = private.call_member(sequence, module, data)
        except Exception as error:
            if hasattr(error, "add_note"):  # Python 3.11 and later
                error.add_note(f"Failed while executing module '{name}'.")
            raise
    return data


def shortcut(module: Any, data: TensorDictBase) -> bool:
    """Do what ``module(data)`` does and return True, or do nothing and return False."""
    call = type(module) in _WRAPPERS and type(data) is TensorDict and private.plain_call(module)
    if not call:
        return False
    function, in_keys, out_keys = call
    entries, inputs = entries_of(data), []
    for key in in_keys:
        value = entries.get(key) if type(key) is str else data.get(key, None)
        if type(value) is not Tensor:
            return False
        inputs.append(value)
    result = function(*inputs)
    key = out_keys[0] if len(out_keys) == 1 else None
    if type(result) is Tensor and type(key) is str and key != "_":
        private.set_tensor(data, key, result)
    else:
        private.write_outputs(module, data, _as_tuple(result, out_keys))
    return True


def _as_tuple(result: Any, keys: list[Any]) -> tuple[Any, ...]:
    if isinstance(result, tuple):
        return result
    if isinstance(result, dict | TensorDictBase) and all(key in result for key in keys):
        return tuple(result.get(key) for key in keys)
    return () if result is None else (result,)
