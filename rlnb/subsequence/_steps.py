"""A sequence, however nested, as a flat list of steps that read and write keys."""

from dataclasses import dataclass, field

from tensordict import NestedKey
from tensordict.nn import (
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    WrapModule,
)
from torch import nn
from torchrl.modules import ConsistentDropoutModule, GRUModule, LSTMModule

from rlnb._internals import subsequence as private
from rlnb._internals.modules import draws_sample, has_hooks, hides_outputs, members_of
from rlnb.subsequence._keys import key_set, real_keys
from rlnb.subsequence._sequences import is_standard, runs_as_actor

Place = tuple[str, ...]


@dataclass(slots=True)
class KeyedStep:
    module: TensorDictModuleBase
    place: Place  # its name in each sequence around it
    reads: list[NestedKey]
    writes: list[NestedKey]
    optional: set[NestedKey] = field(default_factory=set)  # reads that may be absent
    opaque: bool = False  # it declares no keys, so it may read and write any
    skipped_with: range | None = None  # the steps that `partial_tolerant` runs or skips as one

    def __str__(self) -> str:
        return f"module {'.'.join(self.place)} ({self.name})"

    @property
    def name(self) -> str:
        inner = self.module
        if isinstance(inner, WrapModule):
            inner = inner.func
        elif type(inner) is TensorDictModule:
            inner = inner.module
        return getattr(inner, "__name__", type(inner).__name__)


def flatten(sequence: TensorDictSequential) -> list[KeyedStep]:
    steps: list[KeyedStep] = []
    _add_members(sequence, (), steps)
    _add_hidden_writes(steps)
    return steps


def _add_members(sequence: TensorDictSequential, place: Place, steps: list[KeyedStep]) -> None:
    members = members_of(sequence)
    # A probabilistic sequence stores the option, but runs every member.
    tolerant = sequence.partial_tolerant and not runs_as_actor(sequence)
    scorer = None if draws_sample(sequence) else next(reversed(members))
    for name, member in members.items():
        first = len(steps)
        if name != scorer and _can_enter(member):
            _add_members(member, (*place, name), steps)
        else:
            steps.append(_describe(member, (*place, name)))
            if name == scorer:
                steps[-1].reads += real_keys(getattr(member, "dist_sample_keys", []))
        if tolerant:
            for step in steps[first:]:
                if step.skipped_with is None:
                    step.skipped_with = range(first, len(steps))
                    step.optional.clear()  # the sequence skips it unless every key is there


def _can_enter(module: nn.Module) -> bool:
    """Whether calling ``module`` is the same as calling its members in turn."""
    return is_standard(module) and not has_hooks(module) and not hides_outputs(module)


def _describe(module: TensorDictModuleBase, place: Place) -> KeyedStep:
    step = KeyedStep(module, place, real_keys(module.in_keys), real_keys(module.out_keys))
    step.opaque = not (step.reads or module.out_keys)
    if type(module) is not TensorDictModule:
        for part in module.modules():
            if isinstance(part, WrapModule) and not private.declares_keys(part):
                step.opaque = True
            elif isinstance(part, LSTMModule | GRUModule):  # an absent state starts at zero
                step.optional.update(key for key in part.in_keys[1:] if key != "is_init")
            elif isinstance(part, ConsistentDropoutModule):  # an absent mask is drawn
                step.optional.add(part.in_keys[1])
    return step


def _add_hidden_writes(steps: list[KeyedStep]) -> None:
    """``select_out_keys`` hides a new entry, but lets a module replace one that exists."""
    hiding = [(step, hidden) for step in steps if (hidden := _hidden_outputs(step))]
    if not hiding:
        return
    in_use = key_set(key for step in steps for key in (*step.reads, *step.writes))
    for step, hidden in hiding:
        replaced = [key for key in hidden if in_use.overlapping(key)]
        step.optional.update(set(replaced) - set(step.reads))
        step.reads += replaced
        step.writes += replaced


def _hidden_outputs(step: KeyedStep) -> list[NestedKey]:
    module = step.module
    if not isinstance(module, TensorDictModule) or module.out_keys_source is module.out_keys:
        return []
    shown = set(step.writes)
    return [key for key in real_keys(module.out_keys_source) if key not in shown]
