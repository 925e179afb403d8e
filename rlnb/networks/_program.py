"""Lowering: one walk turns a module into a `Program`, a list of steps on plain tensors."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase, unravel_key
from tensordict.nn import CompositeDistribution, InteractionType, skip_existing
from torch import Tensor, nn
from torchrl.modules import QValueModule

from rlnb._internals import modules as private
from rlnb._internals.containers import find
from rlnb._internals.modules import children_of, has_hooks, members_of
from rlnb.networks._rules import KINDS, RULES, SAMPLERS, STOOD_IN_FOR, core_of, fusable
from rlnb.networks._running import Weights, members, run, run_ensemble
from rlnb.networks._weights import collect_weights, guard_backward, lent
from rlnb.versions import outdated


class Values(dict[NestedKey, Tensor]):
    """What the steps of one network have read and written so far."""

    def __missing__(self, key: NestedKey) -> Tensor:
        if (plain := unravel_key(key)) in self:  # ("action",) is another way to write "action"
            return self[plain]
        raise KeyError(
            f"{key!r} is neither in the batch nor written by the network, which has {list(self)}. "
            "Add it to the batch, or name the right key with the loss's set_keys."
        )


class LoweredStep:
    """One module that reads and writes keys. Without a `function`, it needs a TensorDict."""

    function: Any = None  # (weights, *inputs) -> a tensor for each key that it writes
    obstacle: tuple[Any, str] | None = None  # the part that is called as it is, and why
    stacks = True  # whether the function takes a whole ensemble at once
    repeatable = True  # whether it changes nothing, and always gives the same for the same input
    recurrent = False
    exploration: Any = None  # the type that it runs under in its actor, unless the user sets one

    def __init__(self, module: Any, reads: Any = (), writes: Any = ()) -> None:
        self.module, self.reads, self.writes = module, reads, writes
        self.layers: list[Any] = []

    def blocked_by(self, part: Any, why: str) -> "LoweredStep":
        self.obstacle, self.repeatable = self.obstacle or (part, why), False
        return self

    def __call__(self, weights: Weights, values: Any) -> dict[NestedKey, Any]:
        result = self.function(weights, *[values[key] for key in self.reads])
        if result is NotImplemented:
            written = self.module(TensorDict({key: values[key] for key in self.reads}))
            return {key: written[key] for key in self.writes}
        if type(result) is Tensor and len(self.writes) == 1:
            return {self.writes[0]: result}
        outputs = result if type(result) is tuple else (result,)
        if self.obstacle is None or (
            len(outputs) == len(self.writes) and all(type(output) is Tensor for output in outputs)
        ):
            return dict(zip(self.writes, outputs, strict=True))
        written = private.store(self.module, TensorDict(), result)  # a dict, None or a group
        return {key: written[key] for key in written.keys(True)}


class Program:
    """A module as a function of its weights and its inputs."""

    def __init__(self, module: Any, steps: list[LoweredStep], owner: Any, wanted: Any = ()) -> None:
        self.module, self.steps = module, steps
        self.owner = owner  # the module whose weights it takes: itself, or the actor that holds it
        self.wanted: Collection[NestedKey] = wanted  # the outputs that `only` asked for
        self.reads: list[NestedKey] = getattr(module, "in_keys", [])
        self.opaque = self.recurrent = self.needs_tensordict = False
        self.repeatable = True
        for step in steps:
            self.opaque |= step.obstacle is not None
            self.recurrent |= step.recurrent
            self.needs_tensordict |= step.function is None
            self.repeatable &= step.repeatable
        if self.recurrent:  # the states and "is_init" reach the kernel another way
            self.reads = [key for key in self.reads if any(key in step.reads for step in steps)]
        if self.opaque and not self.needs_tensordict:
            self.needs_tensordict = _reads_a_group(steps)

    @property
    def is_bare(self) -> bool:
        """Whether every step is a known function of tensors, so that no module is called."""
        return not (self.opaque or self.needs_tensordict)

    def weights(self, params: TensorDictBase) -> Weights:
        """Pairs each layer with its tensors in `params`, which mirrors the module."""
        return collect_weights(self.owner, params, {})

    def only(self, *keys: NestedKey) -> "Program":
        """Without the steps that `keys` do not need. One that draws or may have effects stays."""
        wanted = [unravel_key(key) for key in keys]
        needed, kept = set(wanted), []
        for step in reversed(self.steps):
            if not step.repeatable or any(key in needed for key in _changed_by(step)):
                kept.append(step)
                needed.update(step.reads)
        return Program(self.module, kept[::-1], self.owner, wanted)

    def use_rnn(self, rnn: Callable[..., Tensor]) -> "Program":
        """From now on `rnn(module, weights, x)` is the function of each recurrent step."""
        for step in self.steps:
            if step.recurrent:
                step.function = partial(rnn, step.module)
        self.needs_tensordict = self.opaque
        return self

    def __call__(self, weights: Weights, data: Any) -> Any:
        """The inputs and outputs by key. A layer that `weights` lacks uses its own tensors."""
        values = self._inputs(data)
        if self.is_bare:
            return run(self.steps, weights, values)
        tensors = sum(type(value) is Tensor for value in values.values())
        with lent(weights) as borrowers:
            if self.needs_tensordict or tensors < len(self.reads):
                values = self.module(data.copy())
            else:
                run(self.steps, weights, values)
        guard_backward(borrowers, values)
        return values

    def ensemble(
        self, weights: Weights, size: int, data: Any, *, shared: bool = True, loop: bool = False
    ) -> Values:
        """The outputs of `size` members with stacked weights, stacked likewise.

        Unless `data` is `shared`, it has a row for each member. With `loop`, dropout draws its
        masks member by member, as in TorchRL's loop; otherwise all at once, as under vmap.
        """
        if self.is_bare and (self.repeatable or not loop):
            values = self._inputs(data)
            for key, value in values.items() if shared else ():
                values[key] = value.expand(size, *value.shape)
            return run_ensemble(self.steps, weights, size, values)
        inputs = [data] * size if shared else data.unbind(0)
        outputs = [self(*member) for member in zip(members(weights, size), inputs, strict=True)]
        keys = self.wanted or _written(outputs[0], inputs[0])
        return Values({key: torch.stack([output[key] for output in outputs]) for key in keys})

    def _inputs(self, data: Any) -> Values:
        values = Values()
        for key in self.reads:
            if (value := find(data, key)) is not None:
                values[key] = value
        return values


def lower(module: Any, owner: Any = None) -> Program:
    """`module`, or any function of a TensorDict, as a `Program`. Lower it again for each call."""
    why = obstacle_everywhere()
    steps = steps_of(module) if why is None else [LoweredStep(module).blocked_by(module, why)]
    for index, step in enumerate(steps):
        if step.recurrent:
            states = step.module.out_keys[1:]  # which the fused kernel does not keep
            if any(key in states for later in steps[index + 1 :] for key in later.reads):
                step.blocked_by(step.module, "state")
    return Program(module, steps, module if owner is None else owner)


def lower_actor(actor: Any) -> tuple[Program, Any] | None:
    """A stochastic actor's network and its last module, if that makes one plain distribution."""
    if KINDS.get(type(actor)) != "actor" or actor.return_composite or replaced_methods(actor):
        return None
    *_, head = members_of(actor).values()
    if type(head) not in SAMPLERS or children_of(head):
        return None
    network = private.deterministic_part(actor)
    groups = [key[0] for key in network.out_keys if isinstance(key, tuple)]
    if head.distribution_class is CompositeDistribution or any(k in groups for k in head.in_keys):
        return None
    return None if replaced_methods(head) else (lower(network, actor), head)


def function_of(layer: nn.Module) -> Callable[..., Any]:
    """A layer of tensors, such as an MLP, as its bare arithmetic. It misses any later edit."""
    return partial(_function_of(layer, LoweredStep(layer)), {})


def obstacle_everywhere() -> str | None:
    """Why no module at all can be lowered just now, if that is so."""
    if outdated(STOOD_IN_FOR):
        return "outdated"
    return "global mode" if skip_existing() or private.has_global_hooks() else None


def steps_of(module: Any) -> list[LoweredStep]:
    """The walk over the modules that read and write keys."""
    kind = KINDS.get(type(module))
    if kind is None:
        return [LoweredStep(module).blocked_by(module, "unknown")]
    if has_hooks(module) or (kind != "wrapper" and replaced_methods(module)):
        return [LoweredStep(module).blocked_by(module, "hook")]
    if kind in ("sequence", "actor") and private.runs_every_member(module):
        inner, exploration = list(members_of(module).values()), vars(module).get("exploration")
        if kind == "actor":
            only_last_draws = private.draws_sample(module) and not module.return_composite
            if type(inner[-1]) not in SAMPLERS or not only_last_draws:
                return [LoweredStep(module).blocked_by(module, "options")]
            exploration = inner[-1].default_interaction_type
        steps = [step for member in inner for step in steps_of(member)]
        for step in steps if isinstance(exploration, InteractionType) else ():
            # Layers such as ConsistentDropout read it. So does the sampler of an inner actor.
            if not step.repeatable and not (kind == "actor" and step.module is inner[-1]):
                step.exploration = exploration
        return steps
    step = LoweredStep(module, *private.keys_of(module))
    if kind == "wrapper" and (layer := private.layer_in(module)) is not None:
        step.function = _function_of(layer, step)
        if type(layer) is nn.Identity:
            step.blocked_by(layer, "identity")
    elif kind == "rule":
        function = _function_of(module, step)
        step.function = None if step.obstacle else function
    elif kind == "recurrent" and fusable(module):
        step.reads, step.writes, step.layers = step.reads[:1], step.writes[:1], [core_of(module)]
        step.recurrent, step.stacks = True, False
    else:
        step.blocked_by(module, "options")
    return [step]


def _function_of(layer: Any, step: LoweredStep, after_linear: bool = False) -> Callable[..., Any]:
    """The walk goes on inside a step, over layers of tensors. What it learns it notes in `step`."""
    rule = RULES.get(type(layer))
    if rule is None or has_hooks(layer) or (rule.covers and not rule.covers(layer)):
        step.blocked_by(layer, "unknown" if not rule else "hook" if has_hooks(layer) else "options")
        return lambda weights, *inputs: layer(*inputs)  # with the weights lent to it
    step.layers.append(layer)
    if not rule.stacks:
        step.stacks = False
    if rule.is_random and rule.is_random(layer):
        step.repeatable = False
    if rule.has_parts:
        parts, after_linear = [], False
        for child in children_of(layer).values():
            parts.append(_function_of(child, step, after_linear))
            after_linear = type(child) is nn.Linear and step.obstacle is None
        return partial(rule.function, parts, layer)
    return (after_linear and rule.after_linear) or partial(rule.function, layer)


def replaced_methods(thing: Any) -> Collection[str]:
    """The methods that have been replaced on this one object, which a fast path would not call."""
    own, methods = vars(thing), _methods_of(type(thing))
    if torch.compiler.is_compiling():  # which cannot trace the quicker way
        return [name for name in methods if name in own]
    return methods.intersection(own)


_METHODS: dict[type, frozenset[str]] = {}


@torch.compiler.assume_constant_result
def _methods_of(kind: type) -> frozenset[str]:
    if kind not in _METHODS:
        found = (item for base in kind.__mro__ for item in vars(base).items())
        names = {name for name, value in found if callable(value) and not isinstance(value, type)}
        _METHODS[kind] = frozenset(names - set(dir(nn.Module)))
    return _METHODS[kind]


def _changed_by(step: LoweredStep) -> list[NestedKey]:
    if type(step.module) is QValueModule and step.reads == step.writes[1:2]:
        return step.writes[::2]  # without a mask, it passes the values on as they are
    return step.writes


def _written(outputs: Any, data: Any) -> list[NestedKey]:
    entries = outputs.items() if isinstance(outputs, dict) else outputs.items(True, True)
    return [key for key, x in entries if isinstance(x, Tensor) and x is not data.get(key, None)]


def _reads_a_group(steps: list[LoweredStep]) -> bool:
    """Whether a step may read, as a whole, a group in which another writes an entry."""
    nested = [key for step in steps for key in step.writes if isinstance(key, tuple)]
    groups = {unravel_key(key[:depth]) for key in nested for depth in range(1, len(key))}
    return any(key in groups for step in steps for key in step.reads)
