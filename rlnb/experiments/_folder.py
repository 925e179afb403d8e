"""An experiment on disk: `experiment.json`, and one JSON file in `runs/` for each run."""

import json
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any
from uuid import uuid4

from rlnb.experiments._run import Run

FORMAT = 1
_KIND = "rlnb experiment"


class CodeChanged(RuntimeError):
    """The folder holds runs that other code made."""


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()  # A run may change the directory.
        self._index, self._runs = self.path / "experiment.json", self.path / "runs"
        self._order = self._read_order()

    @property
    def exists(self) -> bool:
        return self._index.exists()

    def _read_order(self) -> list[str]:
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"{self.path} is a file. Give the name of a folder.")
        others = sorted(path.name for path in self.path.glob("[!.]*"))
        if not others:
            return []
        try:
            index = json.loads(self._index.read_bytes())
            version = index["format"] if index["kind"] == _KIND else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            version = None
        if version is None:
            raise FileExistsError(
                f"{self.path} holds something other than an experiment ({', '.join(others[:3])}). "
                "Give a new or empty folder."
            )
        if version != FORMAT:
            raise ValueError(f"{self.path} has format {version}. Upgrade rlnb to open it.")
        return index["order"]

    def read(self) -> list[Run]:
        """The stored runs, in the order in which they were last asked for."""
        places = {name: place for place, name in enumerate(self._order)}
        runs = []
        for path in sorted(self._runs.glob("[!.]*.json")):
            try:
                runs.append(_decode(json.loads(path.read_bytes())))
            except (ValueError, KeyError, TypeError, AttributeError):
                warnings.warn(f"{path} is damaged, and counts as missing.", stacklevel=3)
        once = {run.name: run for run in runs}  # A copied file is not another seed.
        return sorted(once.values(), key=lambda run: places.get(run.name, len(places)))

    def prepare(self, runs: Sequence[Run]) -> None:
        """Note the runs that are wanted. This also finds a folder that cannot be written."""
        order = list(dict.fromkeys([*(run.name for run in runs), *self._order]))
        if order != self._order:
            self.path.mkdir(parents=True, exist_ok=True)
            _write(self._index, {"kind": _KIND, "format": FORMAT, "order": order})
        self._runs.mkdir(exist_ok=True)

    def write(self, run: Run) -> None:
        _write(self._runs / f"{run.name}.json", _encode(run))

    def set_aside(self, runs: Iterable[Run]) -> None:
        """Move runs into a subfolder, which is an experiment of its own."""
        paths = (self.path / f"replaced-{number}" for number in count(1))
        aside, runs = Folder(next(path for path in paths if not path.exists())), list(runs)
        aside.prepare(runs)
        for run in runs:
            aside.write(run)
            (self._runs / f"{run.name}.json").unlink(missing_ok=True)


def _write(path: Path, contents: dict[str, Any]) -> None:
    """Whenever the process is killed, the file is either whole or as it was."""
    draft = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(json.dumps(contents, allow_nan=False))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _encode(run: Run) -> dict[str, Any]:
    # JSON has no NaN or infinity, so they are written as the text that `float` reads.
    columns = {
        name: [repr(x) if type(x) is float and not math.isfinite(x) else x for x in values]
        for name, values in run.columns.items()
    }
    return {"format": FORMAT, **vars(run), "columns": columns}


def _decode(stored: dict[str, Any]) -> Run:
    del stored["format"]
    for values in stored["columns"].values():
        if str in map(type, values):
            values[:] = [float(x) if type(x) is str else x for x in values]
    return Run(**stored)
