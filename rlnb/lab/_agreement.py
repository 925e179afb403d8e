"""Deciding whether two results are the same, and saying where they are not."""

from collections.abc import Callable, Mapping
from numbers import Integral, Number
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor

Check = Callable[[Any, Any], Any]

# Fused and batched kernels add numbers in another order, so float32 results differ in the last
# digits. Other dtypes take the defaults of `torch.testing`.
_FLOAT32_TOLERANCE: dict[str, Any] = {"rtol": 1e-4, "atol": 1e-5}


class Disagreement(AssertionError):
    """Two functions that should give the same result do not."""


def require_agreement(
    expected: Any, actual: Any, check: Check | None = None, name: str = "result"
) -> None:
    """Raise `Disagreement` unless the results agree. A `check` may raise or return False."""
    if check is None:
        _compare(expected, actual, name)
        return
    try:
        verdict = check(expected, actual)
    except AssertionError as error:
        raise Disagreement(str(error) or "the check failed") from error
    if hasattr(verdict, "all"):  # an element-wise check, such as torch.isclose
        verdict = verdict.all()
    if verdict is not None and not verdict:
        raise Disagreement("the check returned False")


def snapshot(value: Any) -> Any:
    """Copy a result, so that a later call that writes to the same buffers cannot alter it."""
    if isinstance(value, torch.Tensor) or is_tensor_collection(value):
        return value.clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: snapshot(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        # A user's check may read a named tuple's fields.
        rebuild = getattr(value, "_make", type(value))
        return rebuild([snapshot(entry) for entry in value])
    return value


def _compare(expected: Any, actual: Any, path: str) -> None:
    if is_non_tensor(expected) and is_non_tensor(actual):
        _compare(expected.tolist(), actual.tolist(), path)
    elif is_tensor_collection(expected) and is_tensor_collection(actual):
        _compare_tensordicts(expected, actual, path)
    elif isinstance(expected, Mapping) and isinstance(actual, Mapping):
        _compare_entries(expected, actual, path)
    elif isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        _require_equal(len(expected), len(actual), f"the length of {path}")
        _compare_entries(dict(enumerate(expected)), dict(enumerate(actual)), path)
    elif _is_numeric(expected) and _is_numeric(actual):
        _compare_numbers(expected, actual, path)
    elif isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray):
        _compare(expected.tolist(), actual.tolist(), path)
    else:
        _require_equal(type(expected).__name__, type(actual).__name__, f"the type of {path}")
        try:
            _require_equal(expected, actual, path)
        except (RuntimeError, ValueError) as error:  # `!=` met a tensor or an array inside
            raise TypeError(
                f"Cannot compare {path}, of type {type(expected).__name__}. Return its tensors "
                "in a dict, or pass check=f(expected, actual)."
            ) from error


def _compare_tensordicts(expected: Any, actual: Any, path: str) -> None:
    _require_equal(list(expected.batch_size), list(actual.batch_size), f"the batch size of {path}")
    for side in (expected, actual):
        if isinstance(side, LazyStackedTensorDict):
            # A lazy stack lists only the keys that all its members have.
            _compare(expected.unbind(side.stack_dim), actual.unbind(side.stack_dim), path)
            return
    _compare_entries(dict(expected.items()), dict(actual.items()), path)


def _compare_entries(expected: Mapping, actual: Mapping, path: str) -> None:
    if missing := [key for key in expected if key not in actual]:
        raise Disagreement(f"{path} lacks the keys {missing}")
    if extra := [key for key in actual if key not in expected]:
        raise Disagreement(f"{path} has the extra keys {extra}")
    for key, entry in expected.items():
        _compare(entry, actual[key], f"{path}[{key!r}]")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor | Number)


def _compare_numbers(expected: Any, actual: Any, path: str) -> None:
    _require_equal(list(np.shape(expected)), list(np.shape(actual)), f"the shape of {path}")
    if not np.shape(expected) and not all(isinstance(x, torch.Tensor) for x in (expected, actual)):
        _compare_scalars(expected, actual, path)
        return
    expected, actual = _as_tensor(expected), _as_tensor(actual)
    _require_equal(expected.dtype, actual.dtype, f"the dtype of {path}")
    tolerance = _FLOAT32_TOLERANCE if expected.dtype == torch.float32 else {}
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    except AssertionError as error:
        _, *figures = filter(None, str(error).splitlines())  # the first line only says "not close"
        raise Disagreement(f"{path} differs. {'; '.join(figures)}") from None


def _compare_scalars(expected: Any, actual: Any, path: str) -> None:
    """Nobody chooses a plain number's dtype, and it often comes from a float32 `tensor.item()`."""
    expected, actual = (x.item() if hasattr(x, "item") else x for x in (expected, actual))
    if isinstance(expected, Integral) and isinstance(actual, Integral):
        _require_equal(expected, actual, path)
    elif not np.isclose(complex(actual), complex(expected), equal_nan=True, **_FLOAT32_TOLERANCE):
        raise Disagreement(f"{path} is {actual!r}, not {expected!r}")


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    return torch.as_tensor(value.copy())  # torch refuses an array with negative strides


def _require_equal(expected: Any, actual: Any, what: str) -> None:
    if expected != actual:
        raise Disagreement(f"{what} is {actual!r}, not {expected!r}")
