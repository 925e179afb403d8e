"""Writing measurements into the tables of a Markdown page, so that none is typed by hand."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from rlnb.lab._machine import summarise_machine
from rlnb.lab._reports import Report, summarise

Row = dict[str, str]

_TABLE = re.compile(r"(?:^\|.*\|\n)+", re.MULTILINE)
_MACHINE = re.compile(r"(?<=^Machine: ).*", re.MULTILINE)


def replace_table(page: Path, rows: Sequence[Row]) -> None:
    """Put `rows` in place of the page's table that has the same first heading."""
    heading = next(iter(rows[0]))
    if not _rewrite(page, lambda old: rows if next(iter(old[0])) == heading else None):
        raise ValueError(f"{page} has no table whose first heading is {heading!r}.")


def fill_in(page: Path, report: Report) -> None:
    """Update each line whose "Row" is in the report. Columns that a report lacks are kept."""
    measured = {f"`{e['name']}`": summarise(e) for e in report["benchmarks"] if not e["error"]}

    def updated(row: Row) -> Row:
        figures = measured.get(row["Row"], {})
        return {column: figures.get(column.lower(), cell) for column, cell in row.items()}

    _rewrite(page, lambda old: [*map(updated, old)] if "Row" in old[0] else None)
    machine = f"{summarise_machine(report['machine'])}, Python {report['machine']['python']}."
    page.write_text(_MACHINE.sub(machine, page.read_text("utf-8")), "utf-8")


def _rewrite(page: Path, edit: Callable[[list[Row]], Sequence[Row] | None]) -> bool:
    """`edit` gets each table's rows, and returns new ones or None. True if it returned any."""
    edited = False

    def table(match: re.Match[str]) -> str:
        nonlocal edited
        heading, _, *lines = (
            [c.strip() for c in line[1:-1].split("|")] for line in match[0].splitlines()
        )
        rows = edit([dict(zip(heading, cells, strict=False)) for cells in lines])
        if rows is None:
            return match[0]
        edited = True
        top, *body = (f"| {' | '.join(cells)} |" for cells in [rows[0], *map(dict.values, rows)])
        return "\n".join([top, "|---" * len(rows[0]) + "|", *body, ""])

    page.write_text(_TABLE.sub(table, page.read_text("utf-8")), "utf-8")
    return edited
