"""Finding the line of the user's source that a piece of advice is about, and rewriting it.

An edit changes a name or adds a word. It never touches the arguments, so the program stays the
same program.
"""

import ast
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from rlnb.lab.profiler._cells import is_cell, newest_cells_first, still_in_force

Namespace = Mapping[str, Any]
Place = tuple[str, int]  # a file and a line

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Edit(NamedTuple):
    """Line `line` of `file` reads `source`, and should read `change`. Neither is indented."""

    file: str
    line: int
    source: str
    change: str


class Splice(NamedTuple):
    """`text` in place of a stretch of one line. Columns count bytes, as `ast` does."""

    line: int
    start: int
    end: int
    text: str


Rewrite = Callable[[ast.Call], Splice | None]


def use_rlnbs(name: str) -> Rewrite:
    """`Collector(...)` becomes `rlnb.Collector(...)`."""
    return lambda call: _in_place_of(call.func, f"rlnb.{name}")


def add_fused(call: ast.Call) -> Splice | None:
    """`Adam(...)` becomes `Adam(..., fused=True)`."""
    if {keyword.arg for keyword in call.keywords} & {"fused", "foreach", "differentiable", None}:
        return None
    last = call.keywords[-1] if call.keywords else call
    end = (last.end_col_offset or 0) - (last is call)  # before the closing bracket
    return Splice(last.end_lineno or 0, end, end, ", fused=True")


def _in_place_of(node: ast.expr, text: str, extra: int = 0) -> Splice | None:
    if node.end_lineno != node.lineno:
        return None
    return Splice(node.lineno, node.col_offset, (node.end_col_offset or 0) + extra, text)


class Sources:
    """The user's files: those that ran in the profile, those that they import, and the cells."""

    def __init__(self, ran: Mapping[str, Namespace]) -> None:
        self._namespaces = dict(ran)
        for file, namespace in ran.items():
            if is_cell(file):
                self._namespaces |= dict.fromkeys(newest_cells_first(), namespace)
            self._namespaces |= dict(_imported_by(namespace))
        self._trees: dict[str, ast.Module] = {}

    def where_called(self, name: str, rewrite: Rewrite) -> list[Edit]:
        """Rewrite the calls of the stock `name`, in the nearest file or notebook that has any."""
        cells = [file for file in newest_cells_first() if file in self._namespaces]
        notebook = still_in_force({file: self._tree(file) for file in cells})
        files = [{f: self._tree(f).body} for f in self._namespaces if f not in notebook]
        for place in [notebook, *files]:
            edits = []
            for file, statements in place.items():
                namespace = self._namespaces[file]
                calls = [c for c in _calls_in(statements) if _means(c.func, name, namespace)]
                edits += self._apply(file, [rewrite(call) for call in calls])
            if edits:
                return edits
        return []

    def method_to_function(self, place: Place, name: str) -> list[Edit]:
        """`env.rollout(...)` at `place` becomes `rlnb.rollout(env, ...)`."""
        file, line = place
        splices = []
        for call in _calls_in(self._tree(file).body):
            here = call.lineno <= line <= (call.end_lineno or 0)
            if here and isinstance(call.func, ast.Attribute) and call.func.attr == name:
                owner = ast.unparse(call.func.value)
                comma = ", " if call.args or call.keywords else ""
                if owner not in ("rlnb", "torch", "super()"):
                    splices.append(_in_place_of(call.func, f"rlnb.{name}({owner}{comma}", extra=1))
        return self._apply(file, splices)

    def capture(self, place: Place) -> list[Edit]:
        """Decorate the function that begins at `place`, if one call of it is one update."""
        file, line = place
        for node in ast.walk(self._tree(file)):
            if isinstance(node, ast.FunctionDef):
                first = (node.decorator_list[0] if node.decorator_list else node).lineno
                if first == line and not _makes_many_updates(node):
                    source = linecache.getline(file, node.lineno).strip()
                    edit = Edit(file, node.lineno, source, f"@rlnb.capture\n{source}")
                    return [edit, *self._import_for(edit)]
        return []

    def _tree(self, file: str) -> ast.Module:
        if file not in self._trees:
            self._trees[file] = _parsed(linecache.getlines(file)) or ast.Module([], [])
        return self._trees[file]

    def _apply(self, file: str, splices: list[Splice | None]) -> list[Edit]:
        before = linecache.getlines(file)
        after = list(before)
        for line, start, end, text in sorted(filter(None, splices), reverse=True):
            old = after[line - 1].encode()
            after[line - 1] = (old[:start] + text.encode() + old[end:]).decode()
        if after == before or _parsed(after) is None:
            return []
        pairs = enumerate(zip(before, after, strict=True), 1)
        edits = [Edit(file, n, old.strip(), new.strip()) for n, (old, new) in pairs if old != new]
        return [*edits, *self._import_for(edits[0])]

    def _import_for(self, edit: Edit) -> list[Edit]:
        """A file of helpers may not have imported rlnb yet."""
        if "rlnb" not in edit.change or "rlnb" in self._namespaces.get(edit.file, ()):
            return []
        statements = self._tree(edit.file).body
        imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
        earlier = [node.lineno for node in imports if node.lineno < edit.line]
        if not earlier:
            return []
        source = linecache.getline(edit.file, earlier[-1]).strip()
        if "__future__" in source:  # Nothing may come before it.
            return [Edit(edit.file, earlier[-1], source, f"{source}\nimport rlnb")]
        return [Edit(edit.file, earlier[-1], source, f"import rlnb\n{source}")]


def _calls_in(statements: list[ast.stmt]) -> Iterator[ast.Call]:
    return (node for s in statements for node in ast.walk(s) if isinstance(node, ast.Call))


def _parsed(lines: list[str]) -> ast.Module | None:
    try:
        return ast.parse("".join(lines))
    except SyntaxError:
        return None


def _makes_many_updates(function: ast.FunctionDef) -> bool:
    loops = (node for node in ast.walk(function) if isinstance(node, ast.For | ast.While))
    return any(".backward(" in ast.unparse(loop) for loop in loops)


def _imported_by(namespace: Namespace) -> Iterator[tuple[str, Namespace]]:
    for value in list(namespace.values()):
        if type(value) in (FunctionType, type):
            value = sys.modules.get(value.__module__)
        if type(value) is ModuleType:
            file = vars(value).get("__file__")
            library = value.__name__.partition(".")[0] in ("rlnb", "torch", "torchrl", "tensordict")
            if file and not library and not file.startswith(_INSTALLED):
                yield file, vars(value)


def _means(callee: ast.expr, name: str, namespace: Namespace) -> bool:
    """Whether `callee`, a dotted name, stands for the `name` that is not rlnb's."""
    first, *rest = ast.unparse(callee).split(".")
    if not all(part.isidentifier() for part in [first, *rest]):
        return False
    if first not in namespace:  # imported inside a function, or passed in
        return first != "rlnb" and [first, *rest][-1] == name
    value = namespace[first]
    for part in rest:
        value = vars(value).get(part) if isinstance(value, ModuleType) else None
    if not isinstance(value, type | FunctionType):
        return False
    return value.__name__ == name and not value.__module__.startswith("rlnb.")
