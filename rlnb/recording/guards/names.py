"""What a piece of code can read, judged from the names that stand in it."""

import dis
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from rlnb.recording.obstacles import Line, is_library

# With one of these, code can reach an attribute whose name does not stand in it.
_BY_ANY_NAME = {"getattr", "setattr", "delattr", "vars", "__dict__", "attrgetter", "__getstate__"}
_FORWARDING = ("__getattr__", "__setattr__", "__delattr__")


@dataclass(eq=False, frozen=True)
class Reader:
    names: frozenset[str]  # of attributes, and the strings that may be keys
    global_names: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    reads_any_attribute: bool = False
    is_library: bool = True
    lines: dict[str, Line] | None = None  # where each name stands, in the user's code

    def line_of(self, name: object) -> Line | None:
        return self.lines.get(name) if self.lines and type(name) is str else None


ANYONE = Reader(frozenset())  # names nothing, so it only looks into containers
EVERYONE = Reader(frozenset(), reads_any_attribute=True)


def reader_of(code: CodeType, module: str) -> Reader:
    # Code objects from two files are equal if their text is.
    return _reader_of(code, code.co_filename, is_library(module))


@lru_cache(maxsize=4096)
def _reader_of(code: CodeType, file: str, in_library: bool) -> Reader:
    constants = [c for each in code.co_consts for c in (each if type(each) is tuple else [each])]
    names = frozenset([*code.co_names, *(c for c in constants if type(c) is str)])
    by_any_name = not _BY_ANY_NAME.isdisjoint(code.co_names)
    if in_library:
        # A module's __getattr__ opens its __dict__ only for the dicts that it names.
        by_any_name = by_any_name and not (code.co_name in _FORWARDING and "_modules" in names)
        return Reader(names, code.co_names, reads_any_attribute=by_any_name)

    # `co_names` mixes the attribute in `optimizer.step` with a notebook's loop variable `step`.
    global_names, imports, lines = dict[str, None](), [], dict[str, Line]()
    starts, number = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        number = starts.get(instruction.offset) or number
        action, name = instruction.opname, instruction.argval
        if type(name) is not str or action in ("MAKE_CELL", "COPY_FREE_VARS"):
            continue
        if name not in lines or action.startswith("STORE"):
            lines[name] = Line(file, number)
        if action.endswith(("_GLOBAL", "_NAME")) and action != "IMPORT_NAME":
            global_names[name] = None
        elif action == "IMPORT_NAME":
            imports += [name, name.partition(".")[0]]
    if "globals" in global_names:
        global_names |= dict.fromkeys(names)
    return Reader(names, tuple(global_names), tuple(imports), by_any_name, False, lines)
