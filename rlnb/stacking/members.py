"""What a stack's parts have in common: the members, their streams, and the hidden dimension."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from rlnb._internals.stacking import close_level, open_level, put_on_mode, take_off_mode
from rlnb.seeding import seeded
from rlnb.stacking.hiding import MembersDiffer
from rlnb.stacking.streams import Stream

_NOBODYS_SEED = 2**32 - 5


class Members:
    """Checking every member's guards at every call would cost most of the gain.

    But a loop can reach a member only through its parts, unless it holds one by a variable. So
    `edits` counts, for each member, the times that other code may have changed it. Only then are
    its guards checked. In the same way a part may put off a member's counters until then.

    Attributes:
        reachable: The ids of all that the loop can reach by variables, or None if that is too much.
        owed: For each part that has put off some bookkeeping, the call that makes up for it.
    """

    def __init__(self, settings: list[dict[str, Any]], streams: list[Stream]) -> None:
        self.settings, self.streams, self.size = settings, streams, len(streams)
        self.edits = [0] * self.size
        self.reachable: set[int] | None = None
        self.owed: dict[Any, Callable[[], None]] = {}
        self.parts: dict[Any, Any] = {}  # those that run once for all, by the ids of the members'
        self.in_turn: Counter[str] = Counter()  # how often each other part has been called
        self.handed_out: dict[int, Any] = {}  # objects that all members share, and the loop has
        self._outer = Stream(streams[0].devices)  # the global states, while a member's are in use
        self._shared_stream = _unused_stream()  # in place while the loop runs, to see it draw
        self.mode: Any = None
        self.is_running = self._is_hiding = False
        self._calls = 0

    def name(self, member: int) -> str:
        given = ", ".join(f"{key}={value!r}" for key, value in self.settings[member].items())
        return f"member {member} ({given})"

    def pay(self) -> None:
        while self.owed:
            self.owed.popitem()[1]()

    def touch(self) -> None:
        """Other code is about to use the members, or may have."""
        self.pay()
        self.edits = [count + 1 for count in self.edits]

    def while_hiding(self, function: Callable[[], Any]) -> Any:
        """Run some of the loop."""
        self.touch()
        self.is_running = self._is_hiding = True
        callers = Stream()
        self._shared_stream.restore()
        open_level(self.size)
        try:
            with self.mode:
                result = function()
        finally:
            close_level()
            self.is_running = self._is_hiding = False
            self.pay()
            used = Stream()
            callers.restore()
        self._check_shared_stream(used)
        return result

    def outside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a part's own code, for which the members' dimension is an ordinary one."""
        if not self._is_hiding:
            if not self.is_running:
                raise RuntimeError("A stack's parts work only inside run. Use agents[i] outside.")
            return function(*args)
        close_level()
        had_mode, self._is_hiding = take_off_mode(self.mode), False
        try:
            self._calls += 1
            if not self._calls % 256:  # so that a long run does not end in this error
                self._check_shared_stream(Stream())
            if self.reachable is None:
                self.touch()
            return function(*args)
        finally:
            if self.reachable is None:
                self.pay()
            open_level(self.size)
            self._is_hiding = True
            if had_mode:
                put_on_mode(self.mode)

    def _check_shared_stream(self, now: Stream) -> None:
        if not self._shared_stream.is_like(now):
            self._shared_stream = _unused_stream()
            raise MembersDiffer(
                "The loop draws from NumPy or `random`, or sets a seed. Each member alone would "
                "get other numbers.",
                "Draw with torch, or move those lines into a function that build returns.",
            )

    def each(
        self, calls: Sequence[Callable[[], Any]], chosen: Iterable[int] | None = None
    ) -> list[Any]:
        """Make each member's call, with its own random state. An error notes whose it is."""
        outer, results = self._outer, []
        outer.save()
        try:
            for member, call in zip(
                range(self.size) if chosen is None else chosen, calls, strict=True
            ):
                self.streams[member].restore()
                try:
                    results.append(call())
                except Exception as error:
                    blame(error, member)
                    raise
                finally:
                    self.streams[member].save()
        finally:
            outer.restore()
        return results

    @property
    def generators(self) -> list[torch.Generator]:
        return [stream.generator for stream in self.streams]


def _unused_stream() -> Stream:
    with seeded(_NOBODYS_SEED):
        return Stream().detached()


def blame(error: BaseException, member: int) -> None:
    vars(error).setdefault("member", member)
