"""`stack`: the members of a grid, built and checked."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlnb.experiments._planning import check_takes, plan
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
    settings = [{"seed": each.run.seed, **each.settings} for each in planned]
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
