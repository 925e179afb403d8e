"""Stand-ins for the entries that vmap cannot hide a dimension of.

A string for each row is not a tensor, and entries on which the members of a lazy stack differ do
not stack into one. A stand-in carries such rows through the function, so that they come out as
they went in, and refuses to be used, so that no row is mistaken for another.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch


class ObjectPerRow:
    """The non-tensor values of all rows of one vmap level."""

    def __init__(self, rows: list[Any], level: int) -> None:
        self.rows, self.level = rows, level

    def __repr__(self) -> str:
        return f"<one object for each of {len(self.rows)} rows>"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ObjectPerRow):  # tensordict asks this when it stacks or assigns
            return self is other
        self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            "This non-tensor entry has one value for each row. vmap can pass it on, but a "
            "function that reads it needs rlnb.loop_map."
        )

    __bool__ = __format__ = __add__ = __radd__ = __hash__ = _refuse


class TensorPerRow(torch.Tensor):
    """An entry that differs in shape or kind between rows. A row that lacks it holds None."""

    rows: list[Any]
    level: int
    key: str

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs or {})
        if func is torch.Tensor.clone:
            return args[0].map(lambda row: row.clone(), args[0].shape)
        flat = [x for arg in args for x in (arg if isinstance(arg, (list, tuple)) else [arg])]
        raise unusable(*(x for x in flat if isinstance(x, cls)))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<entry {self.key!r}, which differs between {len(self.rows)} rows>"

    def map(self, change: Callable[[Any], Any], batch_size: torch.Size) -> "TensorPerRow":
        rows = [None if row is None else change(row) for row in self.rows]
        return tensor_per_row(rows, self.level, self.key, batch_size, self.device)


def unusable(*entries: TensorPerRow) -> ValueError:
    keys = ", ".join(sorted({repr(entry.key) for entry in entries}))
    return ValueError(
        f"The members of a lazy stack differ at the entry {keys}, so vmap can pass it on but not "
        "compute with it. Select the entries that they share, or use rlnb.loop_map."
    )


def tensor_per_row(
    rows: list[Any], level: int, key: str, batch_size: torch.Size, device: torch.device | None
) -> TensorPerRow:
    # It has the batch shape and the device, which are what a TensorDict checks of an entry.
    result = torch.empty((), device=device).expand(batch_size).as_subclass(TensorPerRow)
    result.rows, result.level, result.key = rows, level, key
    return result


_PROPERTIES = (
    "shape",
    "ndim",
    "device",
    "dtype",
    "is_nested",
    "is_cuda",
    "requires_grad",
    "layout",
)
_METADATA = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES} | {
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.is_shared,
}
