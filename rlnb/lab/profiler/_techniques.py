"""The stock calls that rlnb can replace. They are known by name only: nothing is imported."""

from typing import Any, NamedTuple

from rlnb.lab.profiler._roles import matches


class Technique(NamedTuple):
    seen_in: str  # "module:function" patterns for the stock code at work
    classes: str  # the stock classes that it serves; none if it replaces a function
    speedup: float  # of that code's overhead, as is usual in rlnb's benchmarks
    in_words: str  # the change, for when the line to change cannot be found; {0} is the class


_LOSS_MODULES = "sac td3 td3_bc dqn redq cql iql crossq tqc fql transitive_q"
_BUFFER_METHODS = "sample extend add __iter__ update_priority update_tensordict_priority"
_SAME_ARGUMENTS = "where the {0} is built, use rlnb.{0} with the same arguments"

TECHNIQUES = {
    "capture": Technique(
        "",  # No one call: see `_advice.update_function`.
        "",
        12,
        "move the loss, backward, the optimizer's step and the target update into one function, "
        "and put @rlnb.capture above it",
    ),
    "collect": Technique("torchrl.collectors._single:iterator", "Collector", 5, _SAME_ARGUMENTS),
    "ReplayBuffer": Technique(
        " ".join(f"torchrl.data.replay_buffers.*:{name}" for name in _BUFFER_METHODS.split()),
        "ReplayBuffer TensorDictReplayBuffer TensorDictPrioritizedReplayBuffer",
        2.5,
        _SAME_ARGUMENTS,
    ),
    "non_functional": Technique(
        " ".join(f"torchrl.objectives.{name}:*" for name in _LOSS_MODULES.split()),
        "SACLoss DiscreteSACLoss TD3Loss TD3BCLoss DQNLoss REDQLoss CQLLoss IQLLoss "
        "DiscreteIQLLoss CrossQLoss TQCLoss FQLLoss TransitiveQLoss",
        3,
        "once the {0} is built, add: loss = rlnb.non_functional(loss)",
    ),
    "GAE": Technique("torchrl.objectives.value.advantages:forward", "GAE", 2, _SAME_ARGUMENTS),
    "SoftUpdate": Technique(
        "torchrl.objectives.utils:step", "SoftUpdate HardUpdate", 5, _SAME_ARGUMENTS
    ),
    "fused": Technique(
        "torch.optim.*:step", "Adam AdamW", 2.5, "where the {0} is built, add fused=True"
    ),
    "rollout": Technique(
        "torchrl.envs.common:rollout", "", 3, "turn env.rollout(...) into rlnb.rollout(env, ...)"
    ),
    "step_mdp": Technique(
        "torchrl.envs.utils:step_mdp", "", 4, "call rlnb.step_mdp with the same arguments"
    ),
    "sampler": Technique(
        "torchrl.data.tensor_specs:rand", "", 1.2, "turn spec.rand(...) into rlnb.rand(spec, ...)"
    ),
    "vmap": Technique(
        "torch._functorch.vmap:vmap_impl", "", 2, "use rlnb.vmap with the same arguments"
    ),
}

# Marks for calls that are no technique's. Beneath the first two, nothing is the user's to change.
SEALED = "sealed"
RLNB = "rlnb"  # `explain` may know more about the call's first argument
CAPTURED = "captured"  # likewise; an optimizer beneath it still runs as it is
_MARKS = {
    CAPTURED: "rlnb.recording*:__call__",
    RLNB: "rlnb.rollouts* rlnb.losses* rlnb.replay* rlnb.advantages:* rlnb.targets* rlnb.mdp* "
    "rlnb.specs* rlnb.batching*",
    SEALED: "torchrl.envs.common:step* torchrl.envs.common:*reset torchrl.modules.* "
    "torchrl.objectives.ppo:* torchrl.objectives.a2c:* torch._dynamo.eval_frame:compile_wrapper "
    "rlnb.recording.cache:_record",
}


def technique_of(name: str) -> str | None:
    """The technique that replaces the function "module:function", or a mark, or None."""
    patterns = _MARKS | {key: entry.seen_in for key, entry in TECHNIQUES.items() if entry.seen_in}
    return next((key for key, pattern in patterns.items() if matches(name, pattern)), None)


def is_rlnbs(thing: Any) -> bool:
    """rlnb's classes inherit TorchRL's code, so a stack alone cannot tell whose object runs."""
    modules = (cls.__module__ for cls in type(thing).__mro__)
    return any(
        name.startswith("rlnb.") and not name.startswith(("rlnb.lessons", "rlnb.benchmarks"))
        for name in modules
    )


def is_stock(cls: type, technique: str) -> bool:
    stock = cls.__module__.startswith(("torch.", "torchrl."))
    return stock and cls.__name__ in TECHNIQUES[technique].classes.split()


def serves(technique: str, thing: Any) -> bool:
    """Whether the technique can take over from `thing`, the first argument of the stock call."""
    if not TECHNIQUES[technique].classes:
        return True
    if is_rlnbs(thing):
        return False
    if technique == "non_functional":  # It alone keeps what a subclass has changed.
        return any(is_stock(cls, technique) for cls in type(thing).__mro__)
    if not is_stock(type(thing), technique):
        return False
    if technique == "fused":
        chosen = ("fused", "foreach", "differentiable")
        return not any(group.get(option) for group in thing.param_groups for option in chosen)
    return True
