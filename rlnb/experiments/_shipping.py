"""Sending work to another process, so that it runs the very code and values that the caller has."""

import linecache
import sys
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import cloudpickle

from rlnb.experiments._fingerprint import Fingerprint
from rlnb.experiments._planning import global_generators
from rlnb.experiments._running import Work


@dataclass(frozen=True)
class Parcel:
    """A function and its settings, pickled twice.

    Functions from files go by name, so that a worker imports them, with whatever the import
    registers. But a file may have been edited since the caller imported it, a constant may have
    been set from outside, and a cluster may lack the file. Then the second pickle is used, which
    holds the code itself.
    """

    by_name: bytes
    by_value: bytes | None
    parts: dict[str, str]
    cells: dict[str, Any]  # the source of notebook cells, for tracebacks

    @classmethod
    def of(cls, function: Any, build: Any, settings: list[dict[str, Any]]) -> "Parcel":
        contents = function, build, settings
        try:
            by_name = _dumps(contents)
        except Exception as error:
            raise TypeError(
                f"The function, or something that it uses, cannot be sent to a worker: {error}. "
                "Make such objects inside the function, or pass workers=1 to run it here."
            ) from error
        found = _fingerprint(contents)
        files = found.modules & set(sys.modules) - {"__main__"}
        cells = {name: entry for name, entry in linecache.cache.items() if entry[1:2] == (None,)}
        by_value = _pickle_with(files, contents) if files else by_name
        return cls(by_name, by_value, found.parts if files else {}, cells)

    def open(self, members: list[tuple[int, int]]) -> Work:
        """The work for ``members``: each is an index into the settings, and a seed."""
        linecache.cache.update(self.cells)
        function, build, settings = self._contents()
        return Work(function, build, [{"seed": seed, **settings[at]} for at, seed in members])

    def _contents(self) -> Any:
        try:
            contents = cloudpickle.loads(self.by_name)
            parts = _fingerprint(contents).parts if self.parts else {}
            changed = [name for name in self.parts if parts.get(name) != self.parts[name]]
            if changed:
                raise ImportError(
                    f"The worker's {', '.join(changed)} differs from the caller's. If a file has "
                    "been edited since it was imported, restart Python. Or pass workers=1."
                )
            return contents
        except Exception:
            if self.by_value is None:
                raise
        return cloudpickle.loads(self.by_value)


def _fingerprint(contents: Any) -> Fingerprint:
    return Fingerprint(**dict(zip(("function", "build", "grid"), contents, strict=True)))


def _pickle_with(modules: set[str], contents: Any) -> bytes | None:
    added = [sys.modules[name] for name in modules - cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        with suppress(Exception):  # The first pickle may yet do.
            return _dumps(contents)
        return None
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        for index, generator in enumerate(global_generators()):
            if value is generator:
                return _global_generator, (index,)
        return super().reducer_override(value)


def _global_generator(index: int) -> Any:
    return global_generators()[index]


def _dumps(contents: Any) -> bytes:
    _Pickler(file := BytesIO()).dump(contents)
    return file.getvalue()
