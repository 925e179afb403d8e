"""Calling a module on a TensorDict, without the plumbing around each layer.

Every `TensorDictModule` call asks again whether it was given tensors or a TensorDict, whether
`skip_existing` is on, and how its keys are spelt. Around a small layer that takes as long as the
arithmetic. Here it is asked once, and only the checks on the data remain.
"""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import set_interaction_type
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from rlnb._internals.containers import find
from rlnb._internals.modules import children_of, hooks_of, members_of, put, store
from rlnb.networks._program import LoweredStep, lower, obstacle_everywhere, steps_of
from rlnb.networks._rules import KINDS, RULES


def run_step(step: LoweredStep, data: TensorDictBase) -> TensorDictBase:
    """Fetches the inputs, calls the layer and stores the result. Any other step runs itself."""
    if step.function is None or type(data) is not TensorDict:
        return step.module(data)
    inputs = []
    for key in step.reads:
        inputs.append(value := find(data, key))
        if type(value) is not Tensor:
            return step.module(data)
    result = step.function({}, *inputs)
    if type(result) is Tensor and len(step.writes) == 1 and step.writes[0] != "_":
        return put(data, step.writes[0], result)
    return step.module(data) if result is NotImplemented else store(step.module, data, result)


def call_members(sequence: Any, data: TensorDictBase) -> TensorDictBase:
    """The `forward` of a sequence without options."""
    steps, lowers = [], obstacle_everywhere() is None
    for member in members_of(sequence).values():
        steps += steps_of(member) if lowers else [LoweredStep(member)]
    return _run_in_place(steps, data, sequence)


class Caller:
    """`Caller(module)(data)` is `module(data)`, bit for bit, for any function of a TensorDict.

    It keeps its `program` between calls, and lowers again when the module has been edited.
    """

    def __init__(self, module: Any) -> None:
        self.program = lower(module)
        self._lowered_under = obstacle_everywhere()
        self._parts = _known_parts(module)
        self._types = [*map(type, self._parts)]
        # Dicts compare in C, by identity first, so all this takes a fraction of a new walk. Of a
        # layer without options, a new attribute or a hook is the only edit that matters.
        held = [each for part in self._parts for each in (children_of(part), *hooks_of(part))]
        self._empty = [each for each in held if not each]
        self._counted = [*map(vars, self._parts)]
        self._counts = [*map(len, self._counted)]
        self._compared = [vars(part) for part in self._parts if _has_options(part)]
        self._compared += filter(None, map(children_of, self._parts))
        self._copies = [*map(dict, self._compared)]

    def is_current(self) -> bool:
        try:
            return (
                self._compared == self._copies
                and not any(self._empty)
                and [*map(len, self._counted)] == self._counts
                and [*map(type, self._parts)] == self._types
                and obstacle_everywhere() == self._lowered_under
            )
        except (RuntimeError, ValueError):  # a tensor was replaced, and has no single truth value
            return False

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        if not self.is_current():
            Caller.__init__(self, self.program.module)
        program = self.program
        if type(data) is not TensorDict:
            return program.module(data)
        return _run_in_place(program.steps, data, program.module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.program.module,)


def _known_parts(part: Any) -> list[nn.Module]:
    """The modules that a walk may enter. Any other is called as it is, whatever it holds."""
    kind = type(part)
    if kind not in KINDS and kind not in RULES and kind not in (nn.ModuleList, nn.ModuleDict):
        return []
    return [part, *(inner for child in children_of(part).values() for inner in _known_parts(child))]


def _has_options(part: nn.Module) -> bool:
    rule = RULES.get(type(part))
    return type(part) in KINDS or (rule is not None and bool(rule.covers or rule.is_random))


def _run_in_place(steps: list[LoweredStep], data: TensorDictBase, whole: Any) -> TensorDictBase:
    try:
        for step in steps:
            if step.exploration is None or interaction_type() is not None:
                data = run_step(step, data)
            else:
                with set_interaction_type(step.exploration):
                    data = run_step(step, data)
    except Exception as error:
        if hasattr(error, "add_note") and step.module is not whole:  # Python 3.11 and later
            path = next((name for name, part in whole.named_modules() if part is step.module), "")
            for name in reversed(path.split(".")[1::2]):  # tensordict's note, for each sequence
                error.add_note(f"Failed while executing module '{name}'.")
        raise
    return data
