"""The members of a grid, built and checked: as one `stack`, or as the stacks of an experiment."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rlnb.experiments._planning import check_takes, copied, plan
from rlnb.stacking.agents import Agents, Member


def stack(
    build: Callable[..., Any],
    seeds: int | Iterable[int] = 5,
    grid: Mapping[str, Iterable[Any]] | None = None,
) -> Agents:
    """Call ``build(seed=seed, **settings)`` for each member, to train all of them as one.

    ``agents.run(loop)`` then calls a loop that was written for one agent, once, with what `build`
    returned. Each member draws the random numbers that it would draw alone, and ends on the same
    weights to rounding.

    Args:
        build: returns one agent's parts, such as ``collector, buffer, update``. Before each call,
            its seed goes to ``torch.manual_seed``, ``numpy.random.seed`` and ``random.seed``.
        seeds: a count, or a list.
        grid: for each setting, the values to try. They may change numbers, but no shapes.
    """
    if not callable(build):
        raise TypeError("Pass the function itself, as in stack(build), without calling it.")
    planned = plan(seeds, grid, {})
    check_takes(build, planned[0].settings)
    settings = [copied({"seed": each.run.seed, **each.settings}) for each in planned]
    first = Member.built_by(build, settings[0])
    if (most := first.most_that_fit()) < len(settings):
        raise MemoryError(
            f"Each member will take about {sum(first.nbytes.values()) / 1e6:,.0f} MB, so the free "
            f"memory holds {most} and not {len(settings)}. Use fewer seeds or smaller buffers, or "
            "rlnb.experiment, which makes several stacks."
        )
    members = [first]
    for each in settings[1:]:
        members.append(Member.built_by(build, each))
        first.check_alike(members[-1])
    return Agents(members)


FEWEST = 3  # members, below which a stack gains too little to repay its recording
_MOST_WEIGHTS = 150_000  # in a member, beyond which the time goes on arithmetic, stacked or not


def why_not_stack(first: Member) -> str | None:
    """Why members like this one are better run singly, if they are."""
    if not first.has_captured:
        return "build returns no function from rlnb.capture, so a stack would gain nothing"
    if first.weights > _MOST_WEIGHTS:
        return f"with {first.weights:,} weights in each, a stack would be no faster"
    if _most_in_a_stack(first) < FEWEST:
        return "a stack would not fit in memory"
    return None


def _most_in_a_stack(member: Member) -> int:
    return member.most_that_fit() // max(2, os.cpu_count() or 1)  # every core may hold a stack


def kind_of(settings: dict[str, Any]) -> str:
    """Equal for runs that differ only in their seeds."""
    return repr({**settings, "seed": None})


def stacks_of(
    build: Callable[..., Any], settings: dict[int, dict[str, Any]], singly: dict[int, str]
) -> Iterator[dict[int, Member]]:
    """The members of each stack of runs that can go together, by their runs' numbers.

    The other runs are put into `singly`, each with the reason.
    """
    waiting = dict(settings)
    while len(waiting) >= FEWEST:
        members, refused = dict[int, Member](), set[str]()
        for number, each in list(waiting.items()):
            # Seeds seldom change shapes, so one run stands for its settings.
            if (kind := kind_of(each)) in refused:
                continue
            try:
                member = Member.built_by(build, each)
            except Exception:  # its run alone will say so
                singly[number] = ""
                del waiting[number]
                continue
            first = next(iter(members.values()), member)
            if reason := why_not_stack(member):
                alike = [n for n, x in waiting.items() if kind_of(x) == kind]
                singly |= dict.fromkeys(alike, reason)
                waiting = {n: x for n, x in waiting.items() if n not in alike}
            if reason or member.shapes != first.shapes:
                refused.add(kind)
                continue
            members[number] = member
            del waiting[number]
            if len(members) == _most_in_a_stack(first):
                break
        if len(members) >= FEWEST:
            yield members
        else:
            singly |= dict.fromkeys(members, f"fewer than {FEWEST} runs have these shapes")
    singly |= dict.fromkeys(
        waiting, f"fewer than {FEWEST} runs have these shapes" * (len(settings) >= FEWEST)
    )
