"""Copying a ``TensorDictSequential`` around other members, and calling a member directly.

tensordict's constructors take quadratic time to list a sequence's keys, and each subclass has
arguments of its own. So a selection is a shallow copy of its parent, with the members replaced.
"""

from typing import Any, TypeVar

from tensordict import NestedKey, TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential, WrapModule
from torch import Tensor, nn

from rlnb._internals.rollouts import has_hooks

__all__ = [
    "DRAWS_ARGUMENT",
    "call_member",
    "copy_without_members",
    "declares_keys",
    "draws_sample",
    "hides_outputs",
    "members_of",
    "plain_call",
    "set_head",
    "set_members",
    "set_tensor",
    "show_only",
    "write_outputs",
]

Kind = TypeVar("Kind", bound=TensorDictSequential)

# How a probabilistic sequence tells its last member whether to draw a sample.
DRAWS_ARGUMENT = "_requires_sample"

_MODULE_CALL = nn.Module.__call__
_ABOUT_MEMBERS = {"_det_part", "_ordered_dict", "_requires_sample", "return_composite"}


def plain_call(module: TensorDictModule) -> tuple[Any, list[NestedKey], list[NestedKey]] | None:
    """Its function, inputs and outputs, unless a hook or an option makes a call do more.

    The function is a layer's ``forward`` if ``__call__`` would only pass the call on. The caller
    rules out global hooks. This runs for each member at each call, so it reads dicts directly.
    """
    own = module.__dict__
    if (
        has_hooks(module)
        or own["inplace"] is not True
        or own["_kwargs"] is not None
        or own["method"] is not None
        or own["method_kwargs"]
        or own["_get_kwargs"]
    ):
        return None
    function = own["module"] if "module" in own else own["_modules"]["module"]
    if type(function).__call__ is _MODULE_CALL and not has_hooks(function):
        function = function.forward
    return function, own["_in_keys"], own["_out_keys"]


def call_member(sequence: TensorDictSequential, module: nn.Module, data: Any) -> Any:
    """Call one member as tensordict does, ``partial_tolerant`` included."""
    return sequence._run_module(module, data)


def set_tensor(data: TensorDict, key: str, value: Tensor) -> None:
    """``data.set(key, value)`` with every check, but without parsing the key."""
    data._set_str(key, value, inplace=False, validated=False)


def write_outputs(module: TensorDictModule, data: TensorDict, outputs: tuple[Any, ...]) -> None:
    module._write_to_tensordict(data, outputs)


def members_of(sequence: TensorDictSequential) -> dict[str, TensorDictModuleBase]:
    """The members by name, repeated ones included. A list names them "0", "1" and so on."""
    return sequence._modules["module"]._modules


def declares_keys(wrapped: WrapModule) -> bool:
    """Whether both of its lists were given. One that was left out reads as empty."""
    return "_in_keys" in wrapped.__dict__ and "_out_keys" in wrapped.__dict__


def hides_outputs(sequence: TensorDictSequential) -> bool:
    """Whether it has ``selected_out_keys``."""
    return sequence._select_before_return


def draws_sample(sequence: TensorDictSequential) -> bool:
    """False for a probabilistic sequence whose last member scores a sample made before it."""
    return sequence.__dict__.get("_requires_sample", True)


def copy_without_members(sequence: TensorDictSequential, kind: type[Kind]) -> Kind:
    """An instance of ``kind`` with the options, attributes and hooks of ``sequence``."""
    result = object.__new__(kind)
    for name, value in sequence.__dict__.items():
        if name not in _ABOUT_MEMBERS and name != "_compiled_call_impl":
            result.__dict__[name] = value.copy() if isinstance(value, dict | set) else value
    return result


def set_members(
    sequence: TensorDictSequential,
    members: nn.ModuleList | nn.ModuleDict,
    in_keys: list[NestedKey],
    out_keys: list[NestedKey],
) -> None:
    """Replace its members and keys. It then hides none of its outputs."""
    sequence._modules["module"] = members
    sequence._select_before_return = False
    sequence.in_keys, sequence.out_keys = in_keys, out_keys


def show_only(sequence: TensorDictSequential, out_keys: list[NestedKey]) -> None:
    """``select_out_keys`` without its quadratic check."""
    sequence._select_before_return = True
    sequence._out_keys_apparent = out_keys


def set_head(
    sequence: TensorDictSequential, head: TensorDictSequential, *, composite: bool, draws: bool
) -> None:
    """Complete a probabilistic sequence. ``head`` holds all of its members but the last."""
    sequence.__dict__.update(
        _det_part=head,
        _ordered_dict=isinstance(sequence.module, nn.ModuleDict),
        _requires_sample=draws,
        return_composite=composite,
    )
