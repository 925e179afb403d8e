"""The stock calls that rlnb can replace. They are known by name only: nothing is imported."""

from typing import NamedTuple

from rlnb.lab.profiler._roles import matches


class Technique(NamedTuple):
    replaces: str  # "module:function" patterns
    change: str


_LOSSES = ["sac", "td3", "td3_bc", "dqn", "redq", "cql", "iql", "crossq", "tqc", "fql"]

TECHNIQUES = {
    "collect": Technique(
        "torchrl.collectors._single:iterator",
        "collector = rlnb.collect(env, policy, frames_per_batch=...)",
    ),
    "rollout": Technique("torchrl.envs.common:rollout", "rlnb.rollout(env, steps, policy)"),
    "non_functional": Technique(
        " ".join(f"torchrl.objectives.{name}:*" for name in [*_LOSSES, "transitive_q"]),
        "loss = rlnb.non_functional(loss)",
    ),
    "SoftUpdate": Technique(
        "torchrl.objectives.utils:step",
        "updater = rlnb.SoftUpdate(loss, tau=...), or rlnb.HardUpdate",
    ),
    "step_mdp": Technique(
        "torchrl.envs.utils:step_mdp torchrl.envs.common:step_mdp", "rlnb.step_mdp(data)"
    ),
    "sampler": Technique("torchrl.data.tensor_specs:rand", "draw = rlnb.sampler(spec)"),
    "vmap": Technique("torch._functorch.vmap:vmap_impl", "rlnb.vmap(function)"),
}

# Beneath one of these calls, nothing is the user's to change.
SEALED = "sealed"
CONVERTED = "converted"  # sealed too, and shows that the loss around it has been converted
_SEALING = (
    "rlnb.rollouts* rlnb.targets* rlnb.mdp* rlnb.specs* rlnb.batching* "
    "torchrl.envs.common:step torchrl.envs.common:reset torchrl.envs.common:*step_and_maybe_reset "
    "torchrl.modules.* torchrl.objectives.value.*"
)


def technique_of(name: str) -> str | None:
    """The technique that replaces the function "module:function", or a mark, or None."""
    if matches(name, "rlnb.losses*"):
        return CONVERTED
    if matches(name, _SEALING):
        return SEALED
    return next((key for key, entry in TECHNIQUES.items() if matches(name, entry.replaces)), None)
