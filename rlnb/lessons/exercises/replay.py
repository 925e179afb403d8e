"""The exercises of lesson 11."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlnb import lab
from rlnb.replay._trees import SumTree


def write_ring(column: Tensor, cursor: int, rows: Tensor) -> int:
    where = torch.arange(cursor, cursor + len(rows)) % len(column)
    column[where] = rows
    return (cursor + len(rows)) % len(column)


def _stops_at_the_end(column: Tensor, cursor: int, rows: Tensor) -> int:
    room = column[cursor : cursor + len(rows)]
    room.copy_(rows[: len(room)])
    return (cursor + len(rows)) % len(column)


def _cursor_runs_on(column: Tensor, cursor: int, rows: Tensor) -> int:
    write_ring(column, cursor, rows)
    return cursor + len(rows)


def _writes_into_a_copy(column: Tensor, cursor: int, rows: Tensor) -> int:
    return write_ring(column.clone(), cursor, rows)


def _row_by_row(column: Tensor, cursor: int, rows: Tensor) -> int:
    for row in rows:
        column[cursor] = row
        cursor = (cursor + 1) % len(column)
    return cursor


def _rolls_the_column(column: Tensor, cursor: int, rows: Tensor) -> int:
    rolled = column.roll(-cursor, 0)
    rolled[: len(rows)] = rows
    column.copy_(rolled.roll(cursor, 0))
    return (cursor + len(rows)) % len(column)


def _ring_cases() -> Iterator[tuple[Tensor, int, Tensor]]:
    yield torch.zeros(5), 1, torch.tensor([1.0, 2])
    yield torch.zeros(5), 3, torch.tensor([1.0, 2])
    yield torch.zeros(5), 4, torch.tensor([1.0, 2, 3])
    yield torch.zeros(3, 2), 2, torch.rand(3, 2)
    yield torch.zeros(2_000, 2), 1_980, torch.rand(40, 2)


def _run_ring(function: Callable[..., Any], column: Tensor, cursor: int, rows: Tensor) -> Any:
    return {"next cursor": int(function(column, cursor, rows)), "column afterwards": column}


def _any_ring(draw: lab.Draw) -> tuple[Tensor, int, Tensor]:
    capacity, shape = draw.length(), draw.shape()
    cursor, count = draw.integer(0, capacity - 1), draw.integer(0, capacity)
    column = draw.stored(capacity, *shape)
    return column, cursor, draw.laid_out(column[torch.randperm(capacity)[:count]] + 1)


def _adds_the_rows(column: Tensor, cursor: int, rows: Tensor) -> int:
    column.index_add_(0, torch.arange(cursor, cursor + len(rows)) % len(column), rows)
    return (cursor + len(rows)) % len(column)


ring_exercise = lab.Exercise(
    write_ring,
    _ring_cases,
    inputs=_any_ring,
    run=_run_ring,
    unchanged=["rows"],
    rules=[lab.no_loop, lab.at_most(bytes=lambda column, cursor, rows: 1_000 + 100 * len(rows))],
    mistakes={
        _stops_at_the_end: "A slice stops at the last row. What is left over belongs at row 0.",
        _cursor_runs_on: "The cursor goes round too: after the last row it is 0.",
        _writes_into_a_copy: "Write into `column` itself. Indexing with a tensor reads a copy.",
        _row_by_row: "Work out all the row numbers at once, and assign once.",
        _rolls_the_column: "That copies the whole column. Touch only the rows that change.",
        _adds_the_rows: "Once the ring has gone round, the new rows replace old ones.",
    },
)


def slice_starts(done: Tensor, newest: int, length: int) -> Tensor:
    ends = done.clone()
    ends[newest] = True
    # Every step of a slice but its last must have a successor.
    steps = (torch.arange(len(done))[:, None] + torch.arange(length - 1)) % len(done)
    return ~ends[steps].any(dim=1)


def _windows(done: Tensor, count: int) -> Tensor:
    return (torch.arange(len(done))[:, None] + torch.arange(count)) % len(done)


def _forgets_the_write_position(done: Tensor, newest: int, length: int) -> Tensor:
    return ~done[_windows(done, length - 1)].any(dim=1)


def _never_takes_the_last_step(done: Tensor, newest: int, length: int) -> Tensor:
    return slice_starts(done, newest, length + 1)


def _does_not_wrap(done: Tensor, newest: int, length: int) -> Tensor:
    return slice_starts(done, newest, length) & (torch.arange(len(done)) + length <= len(done))


def _marks_the_stored_flag(done: Tensor, newest: int, length: int) -> Tensor:
    done[newest] = True
    return slice_starts(done, newest, length)


def _start_by_start(done: Tensor, newest: int, length: int) -> Tensor:
    starts = []
    for steps in _windows(done, length - 1):
        starts.append(not (done[steps].any() or (steps == newest).any()))
    return torch.tensor(starts)


def _start_cases() -> Iterator[tuple[Tensor, int, int]]:
    for flags, newest, length in [
        ("001001", 5, 2),
        ("001001", 5, 3),
        ("000001", 2, 3),
        ("001000", 2, 3),
        ("010000", 3, 1),
    ]:
        yield torch.tensor([flag == "1" for flag in flags]), newest, length
    yield torch.rand(60) < 0.1, 25, 4
    yield torch.arange(60) == 3, 40, 20


def _any_starts(draw: lab.Draw) -> tuple[Tensor, int, int]:
    rows = draw.length(100)
    return draw.flags(rows), draw.integer(0, rows - 1), draw.length(rows)


starts_exercise = lab.Exercise(
    slice_starts,
    _start_cases,
    inputs=_any_starts,
    unchanged=["done"],
    rules=[lab.no_loop],
    mistakes={
        _forgets_the_write_position: "The row after the newest step holds the oldest one.",
        _never_takes_the_last_step: "A slice may end on its episode's last step, only not pass it.",
        _does_not_wrap: "Row 0 follows the last row, and a slice may go round.",
        _marks_the_stored_flag: "The newest step's episode goes on. Mark it in a copy of `done`.",
        _start_by_start: "Make a table of row numbers, with one row of the table for each start.",
    },
)


def find_rows(priorities: Tensor, totals: Tensor, mass: Tensor) -> Tensor:
    ends = totals.cumsum(0)
    group = torch.searchsorted(ends, mass, right=True)
    left = mass - (ends - totals)[group]
    inner_ends = priorities[group].cumsum(1)
    return group * priorities.shape[1] + (inner_ends <= left[:, None]).sum(1)


def find_rows_slowly(priorities: Tensor, totals: Tensor, mass: Tensor) -> Tensor:
    return torch.searchsorted(priorities.flatten().cumsum(0), mass, right=True)


def _takes_the_row_before_a_border(priorities: Tensor, totals: Tensor, mass: Tensor) -> Tensor:
    return torch.searchsorted(priorities.flatten().cumsum(0), mass)


def _keeps_the_whole_mass(priorities: Tensor, totals: Tensor, mass: Tensor) -> Tensor:
    group = torch.searchsorted(totals.cumsum(0), mass, right=True)
    return group * priorities.shape[1] + (priorities[group].cumsum(1) <= mass[:, None]).sum(1)


def _draw_by_draw(priorities: Tensor, totals: Tensor, mass: Tensor) -> Tensor:
    return torch.cat([find_rows(priorities, totals, one) for one in mass.split(1)])


def _groups(groups: int, width: int, draws: int) -> tuple[Tensor, Tensor, Tensor]:
    """Whole priorities, so that every sum is exact, and masses that lie on no border."""
    priorities = torch.randint(4, (groups, width)).double()
    mass = torch.randint(int(priorities.sum()), (draws,)).double() + 0.5
    return priorities, priorities.sum(1), mass


def _find_cases() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    priorities = torch.tensor([[3.0, 1], [0, 2], [0, 0], [4, 2]]).double()
    for mass in ([0.5, 3.5], [4.5, 11.5], [0.0, 3, 4, 6]):
        yield priorities.clone(), priorities.sum(1), torch.tensor(mass).double()
    yield _groups(1_000, 64, 20)


def _find_contenders(answer: Callable[..., Tensor]) -> dict[str, Any]:
    arguments = priorities, _, mass = _groups(8_192, 128, 256)
    tree = SumTree(priorities.numel())
    tree.set(np.arange(priorities.numel()), priorities.flatten().numpy())
    fractions = mass.numpy() / tree.total()
    return {
        "naive": lambda: find_rows_slowly(*arguments),
        "yours": lambda: answer(*arguments),
        "rlnb": lambda: torch.from_numpy(tree.find(fractions)),
    }


def _find_budget(priorities: Tensor, totals: Tensor, mass: Tensor) -> int:
    return 2_000 + 64 * (len(totals) + len(mass) * priorities.shape[1])


def _any_groups(draw: lab.Draw) -> tuple[Tensor, Tensor, Tensor]:
    """Many of the masses lie on a border."""
    priorities = draw.tensor(draw.length(100), draw.integer(1, 6)).abs().double()
    priorities[draw.integer(0, len(priorities) - 1), 0] += 1
    mass = torch.randint(int(2 * priorities.sum()), (draw.length(20),)).double() / 2
    return priorities, priorities.sum(1), mass


find_exercise = lab.Exercise(
    find_rows,
    _find_cases,
    inputs=_any_groups,
    unchanged=["priorities", "totals", "mass"],
    rules=[lab.at_most(operations=30, bytes=_find_budget), lab.no_loop, lab.without("numpy")],
    contenders=_find_contenders,
    mistakes={
        find_rows_slowly: "That sums every row. Sum the totals, and then only the chosen groups.",
        _takes_the_row_before_a_border: "A mass on a border belongs to the row that starts there, "
        "or a row with no priority could be drawn. See the argument `right` of searchsorted.",
        _keeps_the_whole_mass: "In a group, search for what is left after the groups before it.",
        _draw_by_draw: "Take all the draws down together: `priorities[group]` has a row for each.",
    },
)
