"""Generalised advantage estimation, by a scan.

An advantage is a discounted sum of TD errors that stops where the episode does:

    δ[t] = reward[t] + γ·V(next)[t] − V[t]     without V(next) if the episode terminated at t
    A[t] = δ[t] + γλ·A[t + 1]                  without A[t + 1] if it ended at t, for any reason
"""

from contextlib import AbstractContextManager, nullcontext
from functools import update_wrapper
from typing import Any

import torch
from torch import Tensor
from torchrl.objectives import value as torchrl_value

from rlnb._internals.advantages import GAE_METHODS, gae_methods_with, is_traced, time_dim_of
from rlnb.boundaries import cut_flags, id_changes, lent_under_next
from rlnb.explaining import Explanation, Reason, explain
from rlnb.losses import non_functional
from rlnb.versions import outdated, untried

__all__ = ["GAE"]

# With this many sequences side by side, one step is enough work to repay a call of its own.
_WIDE = 384


def sums_by_doubling(terms: Tensor, discounts: Tensor) -> Tensor:
    """sums[t] = terms[t] + discounts[t]·sums[t + 1], in log₂(steps) passes. Time comes first."""
    sums, links, reach = terms.clone(), discounts[:-1], 1
    while reach < len(terms):
        # sums[t] covers `reach` steps, and links[t] is the product of their discounts.
        sums[:-reach].add_(links * sums[reach:])
        links = links[:-reach] * links[reach:]
        reach *= 2
    return sums


def sums_by_steps(terms: Tensor, discounts: Tensor) -> Tensor:
    """The same sums, one step at a time: more calls, but each number is touched only once."""
    *earlier, last = terms.unbind()
    sums = [last]
    for term, discount in zip(earlier[::-1], discounts.unbind()[-2::-1], strict=True):
        sums.append(torch.addcmul(term, discount, sums[-1]))
    return torch.stack(sums[::-1])


def discounted_sums(terms: Tensor, discounts: Tensor, time_dim: int) -> Tensor:
    """Those sums along `time_dim`, by whichever way is quicker for the shape."""
    if not terms.numel():
        return terms
    # With time first, every slice of steps is one block of memory.
    terms, discounts = (each.movedim(time_dim, 0).contiguous() for each in (terms, discounts))
    # The gradient of a discount needs sums that the scan has overwritten.
    by_steps = terms.numel() >= _WIDE * len(terms) or discounts.requires_grad
    sums = (sums_by_steps if by_steps else sums_by_doubling)(terms, discounts)
    return sums.movedim(0, time_dim).contiguous()


def _is_known_finite(x: Tensor) -> bool:
    """Only where looking is cheap: a GPU would be waited for, and a trace would depend on it."""
    return x.is_cpu and not is_traced(x) and bool(x.sum().isfinite())


def _reaches(marked: Tensor, done: Tensor, time_dim: int) -> Tensor:
    """For each step, whether it or a later step of its episode is marked."""
    marked, done = marked.flip(time_dim), done.flip(time_dim)
    episode = done.cumsum(time_dim) + 1  # counted from the back
    return ((episode * marked).cummax(time_dim).values == episode).flip(time_dim)


def advantages_and_targets(
    gamma: Tensor,
    lmbda: Tensor,
    value: Tensor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    time_dim: int,
) -> tuple[Tensor, Tensor]:
    """The advantages A of the formula above, and the critic's targets A + V."""
    errors = reward + gamma * torch.where(terminated, 0, next_value) - value
    discounts = torch.where(done, 0, (gamma * lmbda).to(errors.dtype))
    if _is_known_finite(errors):
        advantage = discounted_sums(errors, discounts, time_dim)
    else:  # 0·NaN is NaN, so a NaN would pass the ends of episodes. It is kept out of the sums.
        finite = errors.nan_to_num(0, 0, 0)
        advantage = discounted_sums(finite, discounts, time_dim)
        advantage = advantage.masked_fill(_reaches(finite != errors, done, time_dim), torch.nan)
    return advantage, advantage + value


def _as_vectorized(
    gamma: Tensor, lmbda: Tensor, *values: Tensor, done: Tensor, terminated: Tensor, time_dim: int
) -> tuple[Tensor, Tensor]:
    """`advantages_and_targets`, called as TorchRL calls its own, on inputs that are checked."""
    value, next_value, reward = values
    if not value.shape == next_value.shape == reward.shape == done.shape == terminated.shape:
        names = "value", "next value", "reward", "done", "terminated"
        shapes = zip(names, (*values, done, terminated), strict=True)
        raise RuntimeError(  # the type and the first words are those that TorchRL raises
            "All input tensors (value, reward and done states) must share a unique shape, "
            f"usually (*batch, 1); got {', '.join(f'{n} {tuple(t.shape)}' for n, t in shapes)}."
        )
    if not done.dtype == terminated.dtype == torch.bool:
        raise TypeError(
            f"done and terminated must be torch.bool; got {done.dtype} and {terminated.dtype}. "
            "Convert them with .bool()."
        )
    results = advantages_and_targets(
        gamma, lmbda, value, next_value, reward, done, terminated, time_dim
    )
    return results if value.ndim > 1 else (results[0][:, None], results[1][:, None])


def _as_loop(gamma: Tensor, lmbda: Tensor, *values: Tensor, **flags: Any) -> tuple[Tensor, Tensor]:
    """TorchRL's loop answers in the critic's dtype, whatever the reward's is."""
    advantage, target = _as_vectorized(gamma, lmbda, *values, **flags)
    return advantage.to(values[1].dtype), target.to(values[1].dtype)


def _episodes_marked(gae: Any, batch: Any, time_dim: int | None) -> AbstractContextManager[Any]:
    """`batch`, with a step done wherever the collector's trajectory id changes after it."""
    following = batch.get("next", None) if batch.ndim else None
    if following is None:  # TorchRL's code has the words for these
        return nullcontext(batch)
    cuts = id_changes(batch, time_dim_of(gae, batch, time_dim))
    return lent_under_next(batch, cut_flags(following, gae.tensor_keys, cuts))


class GAE(torchrl_value.GAE):
    """TorchRL's `GAE`, with its arguments and its results to rounding.

    Only the recursion and the calls of the critic are replaced. The recursion is a scan whatever
    `vectorized` says, and the critic runs as it does after `rlnb.non_functional`: without vmap,
    so fused and recurrent critics need no `deactivate_vmap`.
    """

    if not untried():  # another release may call its recursion in another way
        forward, value_estimate = gae_methods_with(_as_loop, _as_vectorized, _episodes_marked)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.value_network is not None:
            non_functional(self)

    update_wrapper(__init__, torchrl_value.GAE.__init__, assigned=())  # help() lists its arguments


@explain.register(torchrl_value.GAE)
def _explain_gae(gae: Any, *_: Any) -> Explanation:
    name, reason = type(gae).__name__, outdated(GAE_METHODS)
    if reason is None and not isinstance(gae, GAE):
        plain = not isinstance(gae, torchrl_value.MultiAgentGAE)
        cure = "Use rlnb.GAE, with the same arguments." if plain else ""
        reason = Reason(name, "It has TorchRL's own recursion.", cure)
    return Explanation(name, reason is None, () if reason is None else (reason,))
