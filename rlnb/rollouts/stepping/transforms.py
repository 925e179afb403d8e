"""The four bookkeeping transforms, for envs whose done flags are all at the top level.

Each does one or two tensor operations a step. In TorchRL each also looks up its keys through its
parent env, which takes several times as long. They serve the steps that are not
replayed from a recording; every other transform runs its own code there.
"""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torchrl.envs import InitTracker, RewardSum, StepCounter, TensorDictPrimer, Transform

from rlnb._internals import rollouts as private
from rlnb._internals.containers import device_of, entries_of

# (the step's input, its outcome so far) -> the outcome
TransformStep = Callable[[TensorDict, TensorDict], TensorDict]


def _count_steps(counter: StepCounter) -> TransformStep:
    count_key, truncated_key = counter.step_count_key, counter.truncated_key
    one = torch.ones((), dtype=torch.int64, device="cpu")  # a Python 1 is wrapped at every use

    def step(data: TensorDict, outcome: TensorDict) -> TensorDict:
        after = entries_of(outcome)
        count = after[count_key] = entries_of(data)[count_key] + one
        if counter.max_steps is not None:
            truncated = count >= counter.max_steps
            if truncated_key in after:
                truncated |= after[truncated_key]
            after[truncated_key] = truncated
            if counter.update_done:
                after["done"] = after["done"] | truncated
        return outcome

    return step


def _track_starts(tracker: InitTracker) -> TransformStep:
    key = tracker.init_key

    def step(data: TensorDict, outcome: TensorDict) -> TensorDict:
        after = entries_of(outcome)
        if key not in after:
            device = device_of(outcome) or "cpu"
            after[key] = torch.zeros_like(after["done"], dtype=torch.bool, device=device)
        return outcome

    return step


def _sum_rewards(summer: RewardSum) -> TransformStep | None:
    pairs = list(zip(summer.in_keys, summer.out_keys, strict=True))
    if summer.missing_tolerance or not all(type(key) is str for pair in pairs for key in pair):
        return None

    def step(data: TensorDict, outcome: TensorDict) -> TensorDict:
        before, after = entries_of(data), entries_of(outcome)
        for reward_key, total_key in pairs:
            after[total_key] = before.get(total_key, 0.0) + after[reward_key]
        return outcome

    return step


def _carry_primers(primer: TensorDictPrimer) -> TransformStep | None:
    keys = list(primer.primers.keys(True, True))
    if not all(type(key) is str for key in keys):
        return None

    def step(data: TensorDict, outcome: TensorDict) -> TensorDict:
        for key in keys:
            if key not in entries_of(outcome):
                outcome.set(key, entries_of(data)[key])
        return outcome

    return step


_PLANNERS: dict[type, Callable[..., TransformStep | None]] = {
    StepCounter: _count_steps,
    InitTracker: _track_starts,
    RewardSum: _sum_rewards,
    TensorDictPrimer: _carry_primers,
}


def fast_step(transform: Transform) -> TransformStep | None:
    """A quicker equivalent of ``transform``'s step, if there is one."""
    kind = type(transform)
    if kind not in _PLANNERS or private.overridden(transform, kind, private.TRANSFORM_METHODS):
        return None
    return _PLANNERS[kind](transform)
