"""Running a policy without the plumbing of each ``TensorDictModule`` call.

Around a small network, that plumbing (dispatch on the arguments, ``skip_existing``, key parsing)
takes about as long as the network. Nothing is cached here: each call reads the policy's present
members, keys and hooks, so a policy may be trained or edited between any two steps.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
    skip_existing,
)
from torch import Tensor
from torchrl import modules
from torchrl.data import BoundedContinuous, Composite, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv, exploration_type

from rlnb._internals import rollouts as private
from rlnb._internals.containers import entries_of
from rlnb.rollouts import _heads
from rlnb.rollouts._heads import put
from rlnb.rollouts._networks import run_network
from rlnb.subsequence._sequences import ProbabilisticSubsequence, Subsequence

Policy = Callable[[TensorDictBase], TensorDictBase]


def run_policy(policy: Policy, data: TensorDictBase) -> TensorDictBase:
    """``policy(data)``."""
    if type(policy) not in _LEAN or skip_existing() or private.has_global_hooks():
        return policy(data)
    return _run(policy, data)


def _run(module: Any, data: TensorDictBase) -> TensorDictBase:
    if type(data) is TensorDict and _is_lean(module):
        return _LEAN[type(module)][1](module, data)
    return module(data)


def _is_lean(module: Any) -> bool:
    lean = _LEAN.get(type(module))
    return lean is not None and not private.has_hooks(module) and lean[0](module)


def _accepts_module(module: TensorDictModule) -> bool:
    return module.inplace is True and private.is_positional(module)


def _run_module(module: TensorDictModule, data: TensorDict) -> TensorDictBase:
    in_keys, out_keys = private.keys_of(module)
    inputs = []
    for key in in_keys:
        value = entries_of(data).get(key) if type(key) is str else data.get(key, None)
        if type(value) is not Tensor:
            return module(data)
        inputs.append(value)
    network = private.child(module, "module")
    outputs = run_network(network, inputs[0]) if len(inputs) == 1 else network(*inputs)
    if type(outputs) is Tensor and len(out_keys) == 1 and out_keys[0] != "_":
        return put(data, out_keys[0], outputs)
    private.write_outputs(module, data, _as_tuple(outputs, out_keys))
    return data


def _as_tuple(outputs: Any, keys: list[Any]) -> tuple[Any, ...]:
    if isinstance(outputs, tuple):
        return outputs
    if isinstance(outputs, (dict, TensorDictBase)) and all(key in outputs for key in keys):
        return tuple(outputs.get(unravel_key(key)) for key in keys)
    return () if outputs is None else (outputs,)


def _accepts_sequence(sequence: TensorDictSequential) -> bool:
    return not (
        sequence.inplace is not None
        or sequence.partial_tolerant
        or private.selects_outputs(sequence)
    )


def _run_sequence(sequence: TensorDictSequential, data: TensorDictBase) -> TensorDictBase:
    for member in private.children(sequence):
        data = _run(member, data)
    return data


def _accepts_actor(actor: ProbabilisticTensorDictSequential) -> bool:
    *_, sampler = private.children(actor)
    return (
        _accepts_sequence(actor)
        and type(sampler) in _SAMPLERS
        and private.deterministic_part(actor) is not None
    )


def _run_actor(actor: ProbabilisticTensorDictSequential, data: TensorDict) -> TensorDictBase:
    *_, sampler = private.children(actor)
    network = private.deterministic_part(actor)
    if exploration_type() is not None:
        return _run(sampler, _run(network, data))
    with set_interaction_type(sampler.default_interaction_type):
        data = _run(network, data)
    return _run(sampler, data)


_MODULES = (TensorDictModule, modules.SafeModule, modules.Actor, modules.ValueOperator)
_SEQUENCES = (TensorDictSequential, modules.SafeSequential, modules.QValueActor, Subsequence)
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
    **dict.fromkeys(_MODULES, (_accepts_module, _run_module)),
    **dict.fromkeys(_SEQUENCES, (_accepts_sequence, _run_sequence)),
    **dict.fromkeys(_ACTORS, (_accepts_actor, _run_actor)),
    **dict.fromkeys(_SAMPLERS, (_heads.accepts_sampler, _heads.draw)),
    **dict.fromkeys(_RECURRENT, (_heads.accepts_recurrent, _heads.step_recurrent)),
    modules.QValueModule: (_heads.accepts_greedy, _heads.choose_greedily),
    modules.EGreedyModule: (_heads.accepts_epsilon, _heads.explore_at_random),
}


def describe_policy(policy: Any) -> Iterator[str]:
    """One sentence for each part of ``policy``, on how it is run."""
    kind = type(policy)
    if kind not in _LEAN:
        yield f"{kind.__name__} is called as it is"
    elif private.has_hooks(policy) or private.has_global_hooks():
        yield f"{kind.__name__} is called as it is, because of a hook"
    elif skip_existing() or not _is_lean(policy):
        yield f"{kind.__name__} is called as it is, because of its options"
    elif kind in _SEQUENCES or kind in _ACTORS:
        for member in private.children(policy):
            yield from describe_policy(member)
    else:
        yield f"{kind.__name__} is run by the engine"


def _draw_from(spec: TensorSpec) -> Tensor:
    """``spec.rand()``, bit for bit. A box of floats takes half as many operations."""
    if type(spec) is BoundedContinuous and spec.dtype is torch.float32:
        low, high = private.bounds_of(spec)
        is_alike = (
            low.dtype is high.dtype is spec.dtype and low.device == high.device == spec.device
        )
        if is_alike and -1 not in spec.shape:
            unit = torch.rand(spec.shape, dtype=spec.dtype, device=spec.device)
            return unit.mul_(high - low).add_(low).clamp_(low, high)
    return spec.rand(torch.Size())


def random_policy(env: EnvBase) -> Policy:
    """``env.rand_action``, with the same draws but no TensorDict built to hold them."""
    inner = env.base_env if type(env) is TransformedEnv else env
    if "rand_action" in vars(env) or private.overridden(inner, EnvBase, ["rand_action"]):
        return env.rand_action
    spec = env.full_action_spec
    is_flat = type(spec) is Composite and all(type(key) is str for key in env.action_keys)
    if not is_flat or not env.batch_locked or any(leaf is None for leaf in spec.values()):
        return env.rand_action

    def act(data: TensorDictBase) -> TensorDictBase:
        for key, leaf in env.full_action_spec.items():  # read anew: a mask may have replaced it
            put(data, key, _draw_from(leaf))
        return data

    return act
