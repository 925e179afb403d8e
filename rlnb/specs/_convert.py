"""Converting a spec's values to NumPy, to one-hot codes and to indices.

A domain check reads every element, and on an accelerator it waits for the device. It can cost more
than the conversion, so it runs only when asked for.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import (
    Choice,
    Composite,
    MultiOneHot,
    OneHot,
    Stacked,
    StackedComposite,
    TensorSpec,
)

from rlnb._internals.specs import choices_of, members_of, specs_of
from rlnb.specs._checks import check_leaf
from rlnb.specs._containers import stack_values
from rlnb.specs._errors import OutOfSpecError, SpecError, not_a_spec
from rlnb.specs._leaves import as_array, as_indices, as_one_hot, stack_arrays
from rlnb.specs._plan import is_stock
from rlnb.versions import untried

__all__ = ["to_categorical", "to_numpy", "to_one_hot"]


def to_numpy(spec: TensorSpec, value: Any, safe: bool | None = None) -> Any:
    """``value`` as a Gymnasium env takes it: arrays, indices for one-hot codes, dicts for keys.

    An array shares memory with a CPU tensor. Floats that NumPy lacks come back as float32.
    With ``safe``, a value outside ``spec`` raises a ValueError that names its key. ``safe=None``
    follows the environment variable ``CHECK_SPEC_ENCODE``, which is off by default.
    """
    return _convert(_NUMPY, spec, value, _checks_by_default() if safe is None else safe)


def to_one_hot(spec: TensorSpec, value: Any, safe: bool | None = None) -> Any:
    """A value of a discrete ``spec`` as boolean one-hot codes; one-hot values are returned as is.

    In a ``Composite`` every discrete entry is converted. ``safe`` is as for ``to_numpy``.
    """
    _require_categories(spec, "to_one_hot")
    return _convert(_ONE_HOT, spec, value, _checks_by_default() if safe is None else safe)


def to_categorical(spec: TensorSpec, value: Any, safe: bool | None = None) -> Any:
    """A value of a discrete ``spec`` as int64 indices; indices are returned as they are.

    In a ``Composite`` every discrete entry is converted. ``safe`` is as for ``to_numpy``.
    """
    _require_categories(spec, "to_categorical")
    return _convert(_INDICES, spec, value, _checks_by_default() if safe is None else safe)


def _checks_by_default() -> bool:
    setting = os.environ.get("CHECK_SPEC_ENCODE")
    if setting in (None, "0", "False", "false"):
        return False
    if setting in ("1", "True", "true"):
        return True
    raise ValueError(f"CHECK_SPEC_ENCODE is {setting!r}. Set it to 0 or 1.")


def _require_categories(spec: Any, method: str) -> None:
    if hasattr(spec, method) or isinstance(spec, Composite):
        return
    if isinstance(spec, Stacked):
        return _require_categories(members_of(spec)[0], method)
    if not isinstance(spec, TensorSpec):
        raise not_a_spec(spec)
    raise TypeError(
        f"{method} needs a categorical or one-hot spec, or a Composite; got {type(spec).__name__}."
    )


class _Conversion(NamedTuple):
    """What differs between the three conversions. ``_convert`` is the walk that they share."""

    method: str
    leaf: Callable[[Any, Any], Any]
    rebuild: Callable[[dict[str, Any], Any], Any]
    stack: Callable[[Sequence[Any], int], Any]


def _convert(conversion: _Conversion, spec: Any, value: Any, safe: bool) -> Any:
    kind = type(spec)
    if not is_stock(spec, conversion.method) or untried():
        if not isinstance(spec, TensorSpec):
            raise not_a_spec(spec)
        if safe:
            check_leaf(spec, value)
        if hasattr(spec, conversion.method):
            return getattr(spec, conversion.method)(value, safe=safe)
        kind = next((base for base in kind.__mro__ if base in _CONTAINERS), kind)
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](conversion, spec, value, safe)
    if safe:
        (_check_choice if kind is Choice else check_leaf)(spec, value)
    return conversion.leaf(spec, value)


@torch.compiler.disable  # when traced, it refuses values that match
def _check_choice(spec: Any, value: Any) -> None:
    """Each sample must match one of the choices, and the samples need not match the same one."""
    if any(_matches(choice, value) for choice in choices_of(spec)):
        return
    if getattr(value, "ndim", 0) <= len(spec.shape):
        raise OutOfSpecError("The value is outside its Choice spec. It matches none of them.")
    for sample in value.unbind(0):
        _check_choice(spec, sample)


def _matches(choice: Any, value: Any) -> bool:
    if not isinstance(choice, TensorSpec):
        return is_non_tensor(value) and value.tolist() == choice.tolist()
    try:
        _convert(_INDICES, choice, value, safe=True)
    except OutOfSpecError:
        return False
    return True


def _convert_entries(conversion: _Conversion, spec: Any, value: Any, safe: bool) -> Any:
    if not isinstance(value, (TensorDict, Mapping)) and not is_tensor_collection(value):
        raise TypeError(f"A Composite's value is a TensorDict, not a {type(value).__name__}.")
    specs, entries = specs_of(spec), {}
    try:
        for key, entry in value.items():
            if key not in specs:
                if conversion is _NUMPY:
                    raise KeyError(
                        f"The value has {key!r}, but the spec has only {list(specs)}. "
                        "Keep the spec's keys with value.select(*spec.keys(True, True))."
                    )
                entries[key] = entry
            elif specs[key] is None:
                entries[key] = conversion.leaf(None, entry)
            else:
                entries[key] = _convert(conversion, specs[key], entry, safe)
        for key, part in specs.items() if safe else ():
            if key not in entries and not (part is None or _is_empty(part)):
                raise OutOfSpecError("The spec has this entry, and the value lacks it.")
    except SpecError as error:
        error.within(key)
        raise
    return conversion.rebuild(entries, value)


def _is_empty(spec: Any) -> bool:
    return isinstance(spec, Composite) and spec.is_empty()


def _convert_members(conversion: _Conversion, spec: Any, value: Any, safe: bool) -> Any:
    members = members_of(spec)
    if not isinstance(value, Tensor) and not is_tensor_collection(value):
        raise TypeError(f"A stack's value is a tensor or TensorDict, not {type(value).__name__}.")
    if conversion is _NUMPY and not safe and _needs_no_splitting(members, value):
        return as_array(None, value)
    dim = value.ndim - len(members[0].shape) - 1 + spec.dim
    parts = value.unbind(dim) if dim >= spec.dim else ()
    if len(parts) != len(members):
        raise OutOfSpecError(f"The value's shape must end in the stack's, {tuple(spec.shape)}.")
    converted = []
    try:
        for index, member in enumerate(members):
            converted.append(_convert(conversion, member, parts[index], safe))
    except SpecError as error:
        error.within(index)
        raise
    return conversion.stack(converted, dim)


def _needs_no_splitting(members: Sequence[Any], value: Any) -> bool:
    """Whether ``value`` is dense, and every member would hand its share to NumPy unchanged."""
    if type(value) is TensorDict:
        if not all(
            type(member) is Composite and is_stock(member, "to_numpy") for member in members
        ):
            return False
        return all(
            _needs_no_splitting([specs_of(member).get(key) for member in members], entry)
            for key, entry in value.items()
        )
    if not isinstance(value, Tensor) or value.is_nested:
        return False
    return all(
        is_stock(member, "to_numpy") and type(member) not in (OneHot, MultiOneHot, *_CONTAINERS)
        for member in members
    )


_CONTAINERS = {
    Composite: _convert_entries,
    Stacked: _convert_members,
    StackedComposite: _convert_members,
}


def _as_dict(entries: dict[str, Any], value: Any) -> dict[str, Any]:
    return entries


def _like_value(entries: dict[str, Any], value: Any) -> Any:
    if not is_tensor_collection(value):
        return entries
    result = value.empty()
    for key, entry in entries.items():
        result.set(key, entry)
    return result


_NUMPY = _Conversion("to_numpy", as_array, _as_dict, stack_arrays)
_ONE_HOT = _Conversion("to_one_hot", as_one_hot, _like_value, stack_values)
_INDICES = _Conversion("to_categorical", as_indices, _like_value, stack_values)
