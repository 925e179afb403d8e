"""Why a selection cannot be made, and what would mend it."""

from collections.abc import Iterable
from difflib import get_close_matches

from tensordict import NestedKey

from rlnb.subsequence._keys import key_set
from rlnb.subsequence._passes import Flow, Value
from rlnb.subsequence._steps import KeyedStep

_DECLARE = "Declare its keys with WrapModule(function, in_keys=[...], out_keys=[...])."
_MOST_LISTED = 8


def require_known(arguments: dict[str, list[NestedKey]], steps: list[KeyedStep]) -> None:
    """Refuse a key that no step reads or writes."""
    known = dict.fromkeys(key for step in steps for key in (*step.reads, *step.writes))
    table = key_set(known)
    for argument, keys in arguments.items():
        for key in keys:
            if not table.overlapping(key):
                raise ValueError(
                    f"{argument} holds {key!r}, which no module reads or writes. "
                    f"{_suggest(key, list(known), steps)}"
                )


def _suggest(key: NestedKey, known: list[NestedKey], steps: list[KeyedStep]) -> str:
    if close := get_close_matches(repr(key), list(map(repr, known)), n=1, cutoff=0.75):
        return f"Did you mean {close[0]}?"
    if opaque := next((step for step in steps if step.opaque), None):
        return f"It may belong to {opaque}. {_DECLARE}"
    return f"The keys in use are {_listed(known)}."


def require_whole_input(flow: Flow, opaque: KeyedStep) -> None:
    """With a step of unknown keys, only a selection that could run everything is safe."""
    if not all(flow.ready):
        raise ValueError(
            f"Cannot select by these in_keys, because {opaque} may read or write any key. "
            f"{_DECLARE}"
        )


def unreachable(flow: Flow, keys: list[NestedKey]) -> ValueError:
    """The error for outputs that cannot be computed. It traces them back to the causes."""
    displaced = []
    lacking: set[Value] = {value for key in keys for value in flow.values(key) if not value.ready}
    for index in reversed(range(len(flow.steps))):
        if lacking.isdisjoint(flow.writes[index]):
            continue
        if index in flow.replaced:
            displaced.append(index)
        else:
            lacking.update(value for value in flow.reads[index] if not value.ready)
    missing = sorted((value.key for value in lacking if value.writer is None), key=repr)

    causes = []
    if missing:
        verb, pronoun = ("is", "it") if len(missing) == 1 else ("are", "them")
        causes.append(f"{_listed(missing)} {verb} missing. Add {pronoun} to in_keys.")
    if displaced:
        index = displaced[-1]
        rest, given = (
            _listed(v.key for v in flow.writes[index] if v in lacking),
            flow.replaced[index],
        )
        causes.append(
            f"{rest} must come from {flow.steps[index]}, which would overwrite the given "
            f"{_listed(given)}. Give both in in_keys, or neither."
        )
    return ValueError(f"Cannot compute {_listed(keys)}: {' Also, '.join(causes)}")


def nothing_to_run(keys: list[NestedKey]) -> ValueError:
    if not keys:
        return ValueError("No module is left, because no output is wanted. Name one in out_keys.")
    return ValueError(
        f"No module is left, because the input already holds {_listed(keys)}. "
        "Ask for a key that comes after in_keys."
    )


def _listed(keys: Iterable[NestedKey]) -> str:
    names = [repr(key) for key in keys]
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
