"""``select_subsequence``: check the request, run the two passes, and build the result."""

from collections.abc import Iterable
from dataclasses import dataclass

from tensordict import NestedKey
from tensordict.nn import TensorDictSequential

from rlnb.subsequence import _errors
from rlnb.subsequence._building import build
from rlnb.subsequence._keys import parse_keys, real_keys
from rlnb.subsequence._passes import Flow, needed_steps
from rlnb.subsequence._steps import flatten
from rlnb.versions import untried

Keys = Iterable[NestedKey] | None


def select_subsequence(
    sequence: TensorDictSequential, in_keys: Keys = None, out_keys: Keys = None
) -> TensorDictSequential:
    """Return a sequence of just the modules that compute ``out_keys`` from ``in_keys``.

    It holds the parent's own modules, so it follows their training, and it gives each of
    ``out_keys`` the value that the parent would leave there. The parent is not changed.

    Args:
        sequence: A ``TensorDictSequential`` or a subclass, such as ``ProbabilisticActor``.
        in_keys: The keys that the caller will supply; by default, the sequence's inputs.
            An intermediate key stands in for the first module that writes it.
        out_keys: The keys wanted; by default, every output that ``in_keys`` suffice for.

    Raises:
        ValueError: If a key is unknown, an output cannot be computed, or no module is left.
    """
    if untried():
        return sequence.select_subsequence(
            parse_keys(in_keys, "in_keys"), parse_keys(out_keys, "out_keys")
        )
    chosen = choose_steps(sequence, in_keys, out_keys)
    return build(sequence, chosen.flow.steps, chosen.kept, chosen.asked)


@dataclass(frozen=True)
class Selection:
    flow: Flow
    kept: set[int]
    asked: list[NestedKey]


def choose_steps(sequence: TensorDictSequential, in_keys: Keys, out_keys: Keys) -> Selection:
    if not isinstance(sequence, TensorDictSequential):
        raise TypeError(
            f"Expected a TensorDictSequential, not {type(sequence).__name__}. Only modules that "
            "declare in_keys and out_keys make a graph to select from."
        )
    given, asked = parse_keys(in_keys, "in_keys"), parse_keys(out_keys, "out_keys")
    steps = flatten(sequence)
    _errors.require_known({"in_keys": given or [], "out_keys": asked or []}, steps)
    flow = Flow(steps, given)

    # A step that declares no keys may write any output, from anything that came before it.
    opaque = [index for index, step in enumerate(steps) if step.opaque]
    always = set(range(opaque[-1] + 1 if opaque else 0))
    if opaque:
        _errors.require_whole_input(flow, steps[opaque[0]])
    if asked is None:  # then a step that runs only for its side effect is wanted too
        always.update(i for i, step in enumerate(steps) if flow.ready[i] and not step.writes)

    outputs = real_keys(sequence.out_keys) if asked is None else asked
    found = {key: flow.values(key) for key in outputs}
    lacking = [key for key, values in found.items() if not all(value.ready for value in values)]
    wanted = [value for values in found.values() for value in values if value.ready]
    kept = needed_steps(flow, wanted, always)
    if lacking and (asked or not kept):
        raise _errors.unreachable(flow, lacking)
    if not kept:
        raise _errors.nothing_to_run(outputs)
    return Selection(flow, kept, asked or [])
