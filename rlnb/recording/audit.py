"""The last defence: running the function again, to see that it still does what its tape does."""

from itertools import zip_longest
from typing import Any

import torch

from rlnb._internals.recording import generator_id, id_of_storage
from rlnb.recording.guards.kinds import Attribute, Item
from rlnb.recording.obstacles import Line
from rlnb.recording.tracing.eager_calls import EagerCall
from rlnb.recording.tracing.recording import Recording

FIRST_AUDIT, GROWTH = 100, 32  # in replays: after 100, 3,200, 102,400...


def agree(old: Recording, new: Recording) -> bool:
    """Whether two recordings do the same work on the same objects."""
    a, b = old.program, new.program
    if a is None or b is None:
        return False
    is_equal = a is b or (a.text, a.slots, a.inputs) == (b.text, b.slots, b.inputs)
    return is_equal and list(map(_identity, old.objects)) == list(map(_identity, new.objects))


def _identity(value: Any) -> Any:
    if isinstance(value, (Item, Attribute)):
        return id(value.owner), value.key
    if isinstance(value, torch.Generator):
        return generator_id(value)
    if isinstance(value, torch.UntypedStorage):
        return id_of_storage(value)
    return value if isinstance(value, EagerCall) else id(value)


def first_difference(old: Recording, new: Recording) -> Line | None:
    assert old.program and new.program
    pairs = zip_longest(old.program.steps, new.program.steps)
    return next((getattr(b, "line", None) for a, b in pairs if repr(a) != repr(b)), None)
