"""Putting into words what the walk could not look into."""

from collections.abc import Iterator
from typing import Any

from tensordict.nn import TensorDictModuleBase

from rlnb.explaining import Explanation, Reason, explain
from rlnb.networks._program import Program, lower
from rlnb.networks._rules import STOOD_IN_FOR
from rlnb.versions import outdated

_WORDS = {
    "unknown": (
        "rlnb has no rule for it, so it is called as it is.",
        "Build it from MLP, ConvNet or nn.Sequential, or wrap the update in rlnb.capture.",
    ),
    "hook": (
        "It has a hook or a replaced method, so it is called as it is.",
        "Remove the hook. safe=True and select_out_keys add one.",
    ),
    "options": (
        "rlnb's rule does not cover its options, so it is called as it is.",
        "Use its default options, or wrap the update in rlnb.capture.",
    ),
    "identity": (
        "It may be passing a group of entries along, so it is called as it is.",
        "Let the next module read the first key.",
    ),
    "state": (
        "A later module reads its final state, which the fused kernel does not keep.",
        "Read its output instead.",
    ),
    "global mode": (
        "set_skip_existing or a global module hook is on, so every module is called as it is.",
        "Turn it off.",
    ),
}


def reasons_of(program: Program, name: str = "") -> Iterator[Reason]:
    """A reason for each step that is called as it is. `name` is what the network is called."""
    parts: Any = getattr(program.owner, "named_modules", list)()
    paths = {id(part): path for path, part in parts}
    for step in program.steps:
        if step.obstacle is not None:
            part, why = step.obstacle
            path = ".".join(filter(None, [name, paths.get(id(part), paths.get(id(step.module)))]))
            kind = getattr(part, "__name__", type(part).__name__)
            yield outdated(STOOD_IN_FOR) or Reason(
                f"{path} ({kind})" if path else kind, *_WORDS[why]
            )


@explain.register(TensorDictModuleBase)
def _explain_network(module: Any, *example: Any) -> Explanation:
    program = lower(module)
    reasons = tuple(reasons_of(program))
    facts = {"steps": len(program.steps), "called as they are": len(reasons)}
    return Explanation(type(module).__name__, not reasons, reasons, facts)
