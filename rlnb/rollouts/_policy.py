"""Running a policy without the plumbing of each ``TensorDictModule`` call.

Around a small network, that plumbing (dispatch on the arguments, ``skip_existing``, key parsing)
takes about as long as the network. Nothing is cached here: each call reads the policy's present
members, keys and hooks, so a policy may be trained or edited between any two steps.
"""

from collections.abc import Callable, Iterator
from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
    set_interaction_type,
    skip_existing,
)
from torchrl import modules
from torchrl.envs import exploration_type

from rlnb._internals import rollouts as private
from rlnb._internals.modules import (
    WRAPPERS,
    deterministic_part,
    has_global_hooks,
    has_hooks,
    hides_outputs,
    is_plain_wrapper,
    members_of,
    shortcut,
    shortcuts_allowed,
)
from rlnb.rollouts import _heads
from rlnb.subsequence._sequences import (
    NetworkSubsequence,
    PolicySubsequence,
    ProbabilisticSubsequence,
    Subsequence,
)

Policy = Callable[[TensorDictBase], TensorDictBase]


def run_policy(policy: Policy, data: TensorDictBase) -> TensorDictBase:
    """``policy(data)``."""
    return _run(policy, data) if shortcuts_allowed() else policy(data)


def _run(module: Any, data: TensorDictBase) -> TensorDictBase:
    if shortcut(module, data):
        return data
    if type(data) is TensorDict and _is_lean(module):
        return _LEAN[type(module)][1](module, data)
    return module(data)


def _is_lean(module: Any) -> bool:
    lean = _LEAN.get(type(module))
    return lean is not None and not has_hooks(module) and lean[0](module)


def _accepts_sequence(sequence: TensorDictSequential) -> bool:
    return sequence.inplace is None and not (sequence.partial_tolerant or hides_outputs(sequence))


def _run_sequence(sequence: TensorDictSequential, data: TensorDictBase) -> TensorDictBase:
    for member in members_of(sequence).values():
        data = _run(member, data)
    return data


def _run_exploring(network: Any, data: TensorDictBase, default: Any, run: Any) -> TensorDictBase:
    """An actor's network runs under its distribution's exploration type, unless one is set."""
    if exploration_type() is not None:
        return run(network, data)
    with set_interaction_type(default):
        return run(network, data)


def _run_selected_network(network: NetworkSubsequence, data: TensorDict) -> TensorDictBase:
    return _run_exploring(network, data, network.exploration, _run_sequence)


def _accepts_actor(actor: ProbabilisticTensorDictSequential) -> bool:
    *_, sampler = members_of(actor).values()
    return _accepts_sequence(actor) and type(sampler) in _SAMPLERS and private.draws_last(actor)


def _run_actor(actor: ProbabilisticTensorDictSequential, data: TensorDict) -> TensorDictBase:
    *_, sampler = members_of(actor).values()
    network, default = deterministic_part(actor), sampler.default_interaction_type
    return _run(sampler, _run_exploring(network, data, default, _run))


_SEQUENCES = (
    TensorDictSequential,
    modules.SafeSequential,
    modules.QValueActor,
    Subsequence,
    PolicySubsequence,
)
_ACTORS = (
    ProbabilisticTensorDictSequential,
    modules.SafeProbabilisticTensorDictSequential,
    modules.ProbabilisticActor,
    ProbabilisticSubsequence,
)
_SAMPLERS = (ProbabilisticTensorDictModule, modules.SafeProbabilisticModule)
_RECURRENT = (modules.LSTMModule, modules.GRUModule)

# exact type -> (whether this module's options are understood, how to run it)
_LEAN: dict[type, tuple[Callable[[Any], bool], Callable[[Any, Any], TensorDictBase]]] = {
    **dict.fromkeys(_SEQUENCES, (_accepts_sequence, _run_sequence)),
    **dict.fromkeys(_ACTORS, (_accepts_actor, _run_actor)),
    **dict.fromkeys(_SAMPLERS, (_heads.accepts_sampler, _heads.draw)),
    **dict.fromkeys(_RECURRENT, (_heads.accepts_recurrent, _heads.step_recurrent)),
    NetworkSubsequence: (_accepts_sequence, _run_selected_network),
    modules.QValueModule: (_heads.accepts_greedy, _heads.choose_greedily),
    modules.EGreedyModule: (_heads.accepts_epsilon, _heads.explore_at_random),
}


def describe_policy(policy: Any) -> Iterator[str]:
    """One sentence for each part of ``policy``, on how it is run."""
    kind = type(policy)
    if kind not in _LEAN and kind not in WRAPPERS:
        yield f"{kind.__name__} is called as it is"
    elif has_hooks(policy) or has_global_hooks():
        yield f"{kind.__name__} is called as it is, because of a hook"
    elif skip_existing() or not (is_plain_wrapper(policy) or _is_lean(policy)):
        yield f"{kind.__name__} is called as it is, because of its options"
    elif isinstance(policy, TensorDictSequential):
        for member in members_of(policy).values():
            yield from describe_policy(member)
    else:
        yield f"{kind.__name__} is run by the engine"
