"""What a stack's parts have in common: the members, their streams, and the hidden dimension."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from rlnb._internals.stacking import close_level, open_level, put_on_mode, take_off_mode
from rlnb.seeding import seeded
from rlnb.stacking.hiding import MembersDiffer
from rlnb.stacking.sharing import Lender
from rlnb.stacking.streams import Stream

_NOBODYS_SEED = 2**32 - 5
_CPU = torch.default_generator


class Members:
    """Checking every member's guards at every call would cost most of the gain.

    But a loop can reach a member only through its parts, unless it holds one by a variable. So
    `edits` counts, for each member, the times that other code may have changed it. Only then are
    its guards checked. In the same way a part may put off a member's counters until then.

    Attributes:
        reachable: The ids of all that the loop can reach by variables, or None if that is too much.
        owed: For each part that has put off some bookkeeping, the call that makes up for it.
        turn: The member whose own code is running, if any is.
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
        self._has_had_turns = False  # since the shared stream was last given a new seed
        self._shared_seed = _NOBODYS_SEED
        self._fault: Exception | None = None  # see `noted`
        self.datasets: list[Any] = []  # the buffers that several members hold
        self._writes: list[int] = []  # their counts, when the loop last went on
        self.lender = Lender()
        self.turn: int | None = None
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
        self._fault, self._shared_seed = None, torch.initial_seed()
        self._writes = [buffer.write_count for buffer in self.datasets]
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
        self._check_unmixed(used)
        return result

    def outside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a part's own code, for which the members' dimension is an ordinary one."""
        if not self._is_hiding:
            if not self.is_running:
                raise RuntimeError("A stack's parts work only inside run. Use agents[i] outside.")
            if self.turn is not None:
                raise MembersDiffer(
                    "One member's code calls back into the loop, and uses a part of all members.",
                    "Define that function in build.",
                )
            return function(*args)
        close_level()
        had_mode, self._is_hiding = take_off_mode(self.mode), False
        try:
            self._calls += 1
            # Now and then, so that a long run does not end in this error.
            if not self._calls % 256 or _CPU.initial_seed() != self._shared_seed:
                self._check_unmixed(Stream())
            if self.reachable is None:
                self.touch()
            return function(*args)
        except Exception as error:
            if isinstance(error, MembersDiffer) or 0 < len(blamed_for(error)) < self.size:
                self.noted(error)
            raise
        finally:
            if self.reachable is None:
                self.pay()
            if self._has_had_turns:
                self._renew_shared_stream()
            open_level(self.size)
            self._is_hiding = True
            if had_mode:
                put_on_mode(self.mode)

    def noted(self, error: Exception) -> Exception:
        """Not every member alone would raise `error`, so the loop must not catch it and go on."""
        self._fault = self._fault or error
        return error

    def _renew_shared_stream(self) -> None:
        """A loop that rewinds the generator does not rewind the members'. The old seed shows it."""
        self._has_had_turns = False
        if torch.equal(_CPU.get_state(), self._shared_stream.generator.get_state()):  # else a fault
            self._shared_seed -= 1
            _CPU.manual_seed(self._shared_seed)
            self._shared_stream.generator.manual_seed(self._shared_seed)

    def _check_unmixed(self, now: Stream) -> None:
        if self._fault:
            error = MembersDiffer(
                "The loop caught an error that not every member alone would raise, and went on "
                f"({type(self._fault).__name__}: {self._fault})",
                "Catch it inside a function that build returns.",
            )
            blame(error, *blamed_for(self._fault))
            raise error from self._fault
        if not self._shared_stream.is_like(now):
            self._shared_stream = _unused_stream()
            raise MembersDiffer(
                "The loop draws from NumPy or `random`, sets a seed or restores a random state. "
                "Each member alone would get other numbers.",
                "Draw with torch, or move those lines into a function that build returns.",
            )
        if self._writes != [buffer.write_count for buffer in self.datasets]:
            raise MembersDiffer(
                "The members write into one replay buffer, so each would learn from all.",
                "Make the buffer inside build.",
            )

    def each(
        self, calls: Sequence[Callable[[], Any]], chosen: Iterable[int] | None = None
    ) -> list[Any]:
        """Make each member's call, with its own random state. An error notes whose it is."""
        outer, results, errors = self._outer, [], {}
        outer.save()
        self._has_had_turns = True
        try:
            for member, call in zip(
                range(self.size) if chosen is None else chosen, calls, strict=True
            ):
                self.turn = member
                self.streams[member].restore()
                try:
                    results.append(call())
                except MembersDiffer:
                    raise
                except Exception as error:  # the others go on, since they may all raise it
                    errors[member] = error
                finally:
                    self.streams[member].save()
        finally:
            self.turn = None
            outer.restore()
        for first in errors.values():
            blame(first, *(n for n, each in errors.items() if type(each) is type(first)))
            raise first
        return results

    @property
    def generators(self) -> list[torch.Generator]:
        return [stream.generator for stream in self.streams]


def _unused_stream() -> Stream:
    with seeded(_NOBODYS_SEED):
        return Stream().detached()


def blame(error: BaseException, *members: int) -> None:
    vars(error).setdefault("stack_members", members)


def blamed_for(error: BaseException) -> tuple[int, ...]:
    """The members that raised `error` or its like. If there are none, it is the loop's."""
    return tuple(vars(error).get("stack_members", ()))
