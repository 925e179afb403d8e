"""The classes of a selection."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictSequential,
    TensorDictSequential,
    set_interaction_type,
)
from tensordict.nn.probabilistic import interaction_type
from torch import nn
from torch.compiler import is_compiling
from torch.distributions import Distribution

from rlnb._internals import subsequence as private
from rlnb._internals.modules import members_of, runs_every_member
from rlnb.networks import call_members, lowers_like
from rlnb.versions import untried


@lowers_like(TensorDictSequential)
class Subsequence(TensorDictSequential):
    """A ``TensorDictSequential`` that calls the layer inside a member without its wrapper.

    It caches nothing about its members, so a hook, a weight or a layer may change at any time.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_simple = len(args) == 1 and type(args[0]) is TensorDict and not kwargs
        if is_simple and not is_compiling() and not untried() and runs_every_member(self):
            return call_members(self, args[0])
        return TensorDictSequential.forward(self, *args, **kwargs)


@lowers_like(TensorDictSequential)
class NetworkSubsequence(Subsequence):
    """A selection from an actor, without its distribution.

    An actor runs its network under the distribution's default exploration type, which layers such
    as ``ConsistentDropout`` read. So does this.
    """

    exploration: InteractionType | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if interaction_type() is not None:
            return super().forward(*args, **kwargs)
        with set_interaction_type(self.exploration):
            return super().forward(*args, **kwargs)


@lowers_like(ProbabilisticTensorDictSequential)
class ProbabilisticSubsequence(ProbabilisticTensorDictSequential):
    """A selection from a probabilistic sequence that still holds a distribution."""


@lowers_like(TensorDictSequential)
class PolicySubsequence(Subsequence, ProbabilisticTensorDictSequential):
    """A selection from an ordinary sequence, such as an actor-critic, that ends in a distribution.

    It runs as its parent does, and also has ``get_dist`` and ``log_prob``, as a loss requires.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(private.DRAWS_ARGUMENT) is False:
            return ProbabilisticTensorDictSequential.forward(self, *args, **kwargs)
        kwargs.pop(private.DRAWS_ARGUMENT, None)
        return super().forward(*args, **kwargs)

    def get_dist_params(
        self, tensordict: TensorDictBase, tensordict_out: TensorDictBase | None = None, **kw: Any
    ) -> TensorDictBase:
        *_, last = members_of(self).values()
        if not isinstance(last, ProbabilisticTensorDictSequential):
            return super().get_dist_params(tensordict, tensordict_out, **kw)
        data = tensordict if tensordict_out is None else tensordict.copy()
        data = last.get_dist_params(super().get_dist_params(data, **kw), **kw)
        if tensordict_out is None:
            return data
        return tensordict_out.update(data.select(*self.out_keys, strict=False))

    def get_dist(
        self, tensordict: TensorDictBase, tensordict_out: TensorDictBase | None = None, **kw: Any
    ) -> Distribution:
        *_, last = members_of(self).values()
        if getattr(last, "return_composite", False):
            return last.get_dist(super().get_dist_params(tensordict.copy(), **kw), **kw)
        return super().get_dist(tensordict, tensordict_out, **kw)


def runs_as_actor(sequence: TensorDictSequential) -> bool:
    """Whether it runs by the rules of a ``ProbabilisticTensorDictSequential``."""
    is_probabilistic = isinstance(sequence, ProbabilisticTensorDictSequential)
    return is_probabilistic and not isinstance(sequence, PolicySubsequence)


_FORWARDS = (
    TensorDictSequential.forward,
    ProbabilisticTensorDictSequential.forward,
    Subsequence.forward,
    NetworkSubsequence.forward,
    PolicySubsequence.forward,
)


def is_standard(module: nn.Module) -> bool:
    """Whether it is a sequence of a class whose behaviour is known. A user's subclass is not."""
    kind = type(module)
    return (
        isinstance(module, TensorDictSequential)
        and kind.__module__.startswith(("tensordict.", "torchrl.", __name__))
        and kind.forward in _FORWARDS
    )
