"""A notebook's cells, as the kernel knows them: every version that has ever been run."""

import ast
import linecache
import sys


def is_cell(file: str) -> bool:
    """IPython compiles each cell of a notebook under a temporary name."""
    return "ipykernel_" in file or "<ipython-" in file


def cell_number(file: str) -> int:
    """The number beside the cell when it last ran, or 0 if IPython's history does not have it."""
    code = "".join(linecache.getlines(file)).strip()
    history = getattr(sys.modules["__main__"], "In", ())
    return max((number for number, ran in enumerate(history) if ran.strip() == code), default=0)


def newest_cells_first() -> list[str]:
    cells = [file for file in linecache.cache if is_cell(file)]
    return sorted(cells, key=cell_number)[::-1]


def still_in_force(cells: dict[str, ast.Module]) -> dict[str, list[ast.stmt]]:
    """The statements of each cell, less those whose names a newer cell has defined again.

    That is how the old version of an edited cell is told from another cell. The newest comes first.
    """
    defined: set[str] = set()
    kept = {}
    for file, tree in cells.items():
        kept[file] = [s for s in tree.body if not (names := _defines(s)) or names - defined]
        defined = defined.union(*map(_defines, tree.body))
    return kept


def _defines(statement: ast.stmt) -> set[str]:
    """`loss = loss.to(device)` builds on the earlier line, and so does not replace it."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
    stored = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    if isinstance(statement, ast.Assign):
        return stored - read if stored else {ast.unparse(place) for place in statement.targets}
    return stored
