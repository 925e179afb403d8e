"""Building a selection: new containers, nested as the parent's are, around its own modules."""

from collections.abc import Collection

from tensordict import NestedKey
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import nn
from torchrl.data import Composite
from torchrl.modules import SafeModule

from rlnb._internals import subsequence as private
from rlnb._internals.modules import draws_sample, hides_outputs, members_of
from rlnb.subsequence._keys import key_set, outer_keys, real_keys
from rlnb.subsequence._sequences import (
    NetworkSubsequence,
    PolicySubsequence,
    ProbabilisticSubsequence,
    Subsequence,
    is_standard,
    runs_as_actor,
)
from rlnb.subsequence._steps import KeyedStep, Place

Members = dict[str, TensorDictModuleBase]

_SAMPLERS = (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential)


def build(
    parent: TensorDictSequential,
    steps: list[KeyedStep],
    kept: Collection[int],
    asked: list[NestedKey],
) -> TensorDictSequential:
    """``parent`` with only the ``kept`` steps."""
    if "forward" in vars(parent):
        raise TypeError(
            "This sequence's forward was replaced on the instance, and would still run every "
            "module. Use a subclass or a hook instead."
        )
    leaves = {step.place for step in steps}
    with_kept: set[Place] = set()
    with_dropped: set[Place] = set()
    for index, step in enumerate(steps):
        around = (step.place[:depth] for depth in range(1, len(step.place) + 1))
        (with_kept if index in kept else with_dropped).update(around)

    def prune(sequence: TensorDictSequential, place: Place) -> TensorDictSequential:
        members = {}
        for name, member in members_of(sequence).items():
            inner = (*place, name)
            if inner in with_kept:
                # A plain sequence is rebuilt even if whole, to gain the fast path.
                is_whole = inner not in with_dropped and type(member) is not TensorDictSequential
                members[name] = member if inner in leaves or is_whole else prune(member, inner)
        return _assemble(sequence, members, outermost=not place)

    result = prune(parent, ())
    if hides_outputs(parent):
        written, wanted = dict.fromkeys(result.out_keys), key_set(asked)
        shown = [key for key in parent.out_keys if key in written]
        shown += [key for key in written if wanted.overlapping(key)]
        private.show_only(result, list(dict.fromkeys(shown)))
    return result


def _assemble(
    parent: TensorDictSequential, members: Members, outermost: bool
) -> TensorDictSequential:
    result = private.copy_without_members(parent, _choose_class(parent, members, outermost))
    _fill(result, members, named=isinstance(parent.module, nn.ModuleDict))
    if isinstance(result, ProbabilisticTensorDictSequential):
        _complete_actor(result, parent, members)
    elif isinstance(result, NetworkSubsequence) and runs_as_actor(parent):
        result.exploration = parent.default_interaction_type
    if isinstance(parent, SafeModule) or isinstance(vars(parent).get("spec"), Composite):
        written = key_set(result.out_keys)
        specs = {
            key: spec for key, spec in parent.spec.items(True, True) if written.overlapping(key)
        }
        result.spec = Composite(specs, shape=parent.spec.shape, device=parent.spec.device)
    return result


def _choose_class(
    parent: TensorDictSequential, members: Members, outermost: bool
) -> type[TensorDictSequential]:
    """A class that runs as the parent's does. One that rlnb does not know is kept."""
    if not is_standard(parent):
        return type(parent)
    draws = [isinstance(member, _SAMPLERS) for member in members.values()]
    if runs_as_actor(parent):
        if any(draws):
            return ProbabilisticSubsequence
        return Subsequence if parent.return_composite else NetworkSubsequence
    if isinstance(parent, NetworkSubsequence):
        return NetworkSubsequence
    offers_distribution = outermost or isinstance(parent, PolicySubsequence)
    return PolicySubsequence if draws[-1] and offers_distribution else Subsequence


def _fill(sequence: TensorDictSequential, members: Members, named: bool) -> None:
    declared = ((real_keys(m.in_keys), real_keys(m.out_keys)) for m in members.values())
    inputs, groups, outputs = outer_keys(declared)
    # A group that mixes the caller's entries with computed ones is an input as a whole.
    passed_in = key_set(inputs)
    inputs = list(dict.fromkeys([*inputs, *filter(passed_in.overlapping, groups)]))
    container = nn.ModuleDict(members) if named else nn.ModuleList(members.values())
    container.training = sequence.training
    private.set_members(sequence, container, inputs, outputs)


def _complete_actor(
    actor: TensorDictSequential, parent: TensorDictSequential, members: Members
) -> None:
    *first, last = members
    head = Subsequence()
    _fill(head, {name: members[name] for name in first}, isinstance(actor.module, nn.ModuleDict))
    was_composite = runs_as_actor(parent) and parent.return_composite
    same_last = last == next(reversed(members_of(parent)))
    composite = was_composite or not isinstance(members[last], _SAMPLERS)
    draws = draws_sample(parent) or not same_last
    private.set_head(actor, head, composite=composite, draws=draws)
    if not draws:  # the last member reads the sample that it scores, without declaring it
        known = key_set([*actor.in_keys, *head.out_keys])
        samples = getattr(members[last], "dist_sample_keys", [])
        actor.in_keys = [*actor.in_keys, *(key for key in samples if not known.overlapping(key))]
