"""rlnb's own objects that the profile found on a general path, with `explain`'s reasons."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from tensordict import is_tensor_collection

from rlnb.explaining import Explanation, explain
from rlnb.lab.profiler._phases import Call, Sample
from rlnb.lab.profiler._techniques import RLNB, is_rlnbs
from rlnb.seeding import rewinding_randomness


class GeneralPath(NamedTuple):
    """An object of rlnb's that took `share` of the time, and why it was not on the fast path."""

    share: float
    explanation: Explanation


def general_paths(shares: Mapping[Sample, float], calls: Mapping[int, Call]) -> list[GeneralPath]:
    """The largest share comes first."""
    by_call: dict[int, float] = defaultdict(float)
    for sample, share in shares.items():
        call = calls.get(sample.call)
        if call and (sample.technique == RLNB or is_rlnbs(call.subject)):
            by_call[sample.call] += share
        if sample.captured in calls:
            by_call[sample.captured] += share
    found: dict[str, GeneralPath] = {}
    for key, share in by_call.items():
        explanation = _explanation(calls[key])
        if explanation and not explanation.fast:
            text = repr(explanation)  # A buffer's `extend` and `sample` give the same one.
            earlier = found[text].share if text in found else 0
            found[text] = GeneralPath(earlier + share, explanation)
    return sorted(found.values(), key=lambda path: -path.share)


def _explanation(call: Call) -> Explanation | None:
    # A loss's path depends on its batch, and a rollout's on its policy.
    example = [value for value in call.arguments.values() if is_tensor_collection(value)][:1]
    if not hasattr(type(call.subject), "make_value_estimator"):
        example = [call.arguments["policy"]] if "policy" in call.arguments else []
    # `explain` refuses an updater, and may fail on an env that the loop has closed. Neither should
    # cost the user their profile.
    with suppress(Exception), rewinding_randomness():
        return explain(call.subject, *example)
    return None
