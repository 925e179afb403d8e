"""Copying a ``TensorDictSequential`` around other members.

tensordict's constructors take quadratic time to list a sequence's keys, and each subclass has
arguments of its own. So a selection is a shallow copy of its parent, with the members replaced.
"""

from typing import TypeVar

from tensordict import NestedKey
from tensordict.nn import TensorDictSequential, WrapModule
from torch import nn

Kind = TypeVar("Kind", bound=TensorDictSequential)

# How a probabilistic sequence tells its last member whether to draw a sample.
DRAWS_ARGUMENT = "_requires_sample"

_ABOUT_MEMBERS = {"_det_part", "_ordered_dict", "_requires_sample", "return_composite"}


def declares_keys(wrapped: WrapModule) -> bool:
    """Whether both of its lists were given. One that was left out reads as empty."""
    return "_in_keys" in wrapped.__dict__ and "_out_keys" in wrapped.__dict__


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
