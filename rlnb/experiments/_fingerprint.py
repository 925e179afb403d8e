"""A digest for each function, class and value of the user's that a function can reach.

Functions are read as bytecode: that is what will run, whatever the file says by now, and it has no
comments or line numbers. Libraries count by name only.
"""

import dis
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LIBRARIES = {"rlnb", "torch", "torchrl", "tensordict", "gymnasium", *sys.stdlib_module_names}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range)


def digest(data: str | bytes) -> str:
    raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return hashlib.sha256(raw).hexdigest()[:16]


class Fingerprint:
    """Walks from ``roots``. The packages that define them are the user's, even if installed."""

    def __init__(self, **roots: Any) -> None:
        self.modules: set[str] = set()  # the user's modules that were reached
        self._own = {_package(getattr(root, "__module__", "")) for root in roots.values()}
        self._texts: dict[str, list[str]] = {}
        self._seen: dict[Any, Any] = {}  # holds the objects, so that no id is used twice
        self._within: list[int] = []
        self.text = "".join(self._note(name, self._describe(root)) for name, root in roots.items())

    @property
    def parts(self) -> dict[str, str]:
        return {name: digest(repr([*dict.fromkeys(x)])) for name, x in self._texts.items()}

    def _note(self, name: str, text: str) -> str:
        self._texts.setdefault(name, []).append(text)
        return text

    def _is_new(self, key: Any, value: Any = None) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, value)
        return is_new

    def _is_users(self, module: str, file: str | None = None) -> bool:
        if module != "__main__" and not module.startswith("rlnb.lessons"):
            package = _package(module)
            file = file or getattr(sys.modules.get(module), "__file__", None) or ""
            if package in _LIBRARIES or (file.startswith(_INSTALLED) and package not in self._own):
                return False
        self.modules.add(module)
        return True

    def _describe(self, value: Any) -> str:
        if type(value) in _PLAIN or isinstance(value, PurePath):
            return repr(value)
        if id(value) in self._within:
            return "itself"
        self._within.append(id(value))
        try:
            return self._describe_once(value)
        finally:
            self._within.pop()

    def _describe_once(self, value: Any) -> str:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            if self._is_users(value.__name__) and self._is_new(id(value), value):
                for name in [name for name in vars(value) if not name.startswith("__")]:
                    self._variable(vars(value), name)
            return value.__name__
        if type(value) in (tuple, list):
            return f"{type(value).__name__}({','.join(map(self._describe, value))})"
        if type(value) is dict:
            return f"dict({','.join(map(self._describe, value.items()))})"
        if isinstance(value, set | frozenset):
            return f"set({','.join(sorted(map(self._describe, value)))})"
        if isinstance(value, property):
            return self._describe((value.fget, value.fset))
        if isinstance(value, cached_property):
            return self._describe(value.func)
        if isinstance(value, staticmethod | classmethod):
            return self._describe(value.__func__)
        # An object that many others hold, as an env's parts hold the env, is read once.
        if self._is_new(id(value), value):
            self._seen["text", id(value)] = self._object(value)
        return self._seen["text", id(value)]

    def _object(self, value: Any) -> str:
        kind = self._class(type(value))
        try:
            if isinstance(value, torch.Tensor):
                data = value.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8)
                state = f"{value.dtype}{value.shape}{digest(data.numpy().tobytes())}"
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                state = f"{value.dtype}{value.shape}{digest(value.tobytes())}"
            elif isinstance(reduced := value.__reduce_ex__(4), str):  # pickled by name
                state = reduced + self._describe(getattr(value, "__wrapped__", None))
            else:
                state = self._describe([[*x] if isinstance(x, Iterator) else x for x in reduced])
        except Exception:  # What cannot be pickled, such as a lock, shows only its attributes.
            state = self._describe(getattr(value, "__dict__", None))
        return f"{kind}({digest(state)})"

    def _class(self, kind: type) -> str:
        if not self._is_users(str(kind.__module__)):
            return f"{_package(str(kind.__module__))}.{kind.__qualname__}"
        if self._is_new(id(kind), kind):
            members = [
                (name, member)
                for name, member in sorted(vars(kind).items())
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
            ]
            self._note(kind.__qualname__, self._describe((kind.__bases__, members)))
        return kind.__qualname__

    def _function(self, function: FunctionType) -> str:
        code, scope, name = function.__code__, function.__globals__, function.__qualname__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = {variable: value for variable, cell in cells.items() for value in _contents(cell)}
        if not self._is_users(scope.get("__name__") or "__main__", scope.get("__file__")):
            # A library's decorator or factory may hold the user's function, and its options.
            held = [x for x in closure.values() if isinstance(x, (FunctionType, *_PLAIN))]
            return f"{_package(function.__module__)}.{name}{self._describe(held) if held else ''}"
        if self._is_new(id(function), function):
            extras = function.__defaults__, function.__kwdefaults__, vars(function)
            self._note(name, self._code(code, scope, closure) + self._describe(extras))
        return name

    def _code(self, code: CodeType, scope: Mapping[str, Any], closure: Mapping[str, Any]) -> str:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        lines = [repr((arguments, getattr(code, "co_exceptiontable", None)))]
        for index, step in enumerate(steps):
            # Python 3.11 does not look up the constant that holds a call's keywords.
            value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            is_code = isinstance(value, CodeType)
            text = self._code(value, scope, closure) if is_code else self._describe(value)
            lines.append(f"{step.opname} {text}")
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and value in scope:
                self._read(scope, value, steps[index + 1 :])
            elif "DEREF" in step.opname and value in closure:
                self._read(closure, value, steps[index + 1 :])
            elif step.opname == "IMPORT_NAME":
                level, names = steps[index - 2].argval, steps[index - 1].argval
                for member in ("", *(f".{name}" for name in names or ())):
                    name = "." * level + (value + member).lstrip(".")
                    self._imported(name, scope.get("__package__"))
        return digest("\n".join(lines))

    def _read(self, scope: Mapping[str, Any], name: str, after: list[dis.Instruction]) -> None:
        """Of ``helpers.f``, note ``f`` alone, so that the rest of that file can be edited."""
        for step in after:
            module = scope[name]
            if not (
                isinstance(module, ModuleType)
                and step.opname in ("LOAD_ATTR", "LOAD_METHOD")
                and step.argval in vars(module)
                and self._is_users(module.__name__)
            ):
                break
            scope, name = vars(module), step.argval
        self._variable(scope, name)

    def _variable(self, scope: Mapping[str, Any], name: str) -> None:
        # A notebook's functions share one scope, but once pickled they need not: so no scope's id.
        if not name.startswith("__") and self._is_new((name, id(scope[name])), scope[name]):
            self._note(name, self._describe(scope[name]))

    def _imported(self, name: str, package: str | None) -> None:
        """An import inside a function will read the file, so here the file is what counts."""
        with suppress(ImportError, ValueError, SyntaxError, OSError):
            name = resolve_name(name, package)
            top = find_spec(_package(name))  # Looking up a dotted name imports its parents.
            if not top or not self._is_users(top.name, top.origin) or not self._is_new(name):
                return
            spec = find_spec(name)
            if spec and spec.origin and spec.origin.endswith(".py"):
                code = compile(Path(spec.origin).read_bytes(), name, "exec")
                self._note(f"the module {name}", self._code(code, {"__package__": spec.parent}, {}))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _contents(cell: CellType) -> Iterator[Any]:
    with suppress(ValueError):  # not assigned yet
        yield cell.cell_contents
