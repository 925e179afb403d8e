"""Mending the losses that choose a critic's inputs by the actor's keys, or that repeat steps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn

from rlnb.losses._loss import NonFunctionalLoss


class ActorView(nn.Module):
    """An actor that declares more inputs than it reads. Its attributes are the actor's own."""

    __slots__ = ("actor", "in_keys", "loss")

    def __init__(self, actor: nn.Module, in_keys: list[NestedKey], loss: NonFunctionalLoss) -> None:
        state = {"__dict__": vars(actor), "actor": actor, "in_keys": in_keys, "loss": loss}
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.actor, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.actor(*args, **kwargs)

    def get_dist(self, data: TensorDictBase) -> Any:
        if not self.loss.repeats_steps(self.actor, data):
            return self.actor.get_dist(data)
        params = self.loss.call_on_sequences(self.actor.get_dist_params, self.actor, data)
        return self.actor.build_dist_from_params(params)


class SelectsByActorKeys(NonFunctionalLoss):
    """For losses that keep only ``actor.in_keys`` of the batch, and then call a critic on that.

    Whatever the critic alone reads is lost there: "is_init" and the state, if it is recurrent.
    """

    def prepared_for(self, batch: TensorDictBase) -> AbstractContextManager[TensorDictBase]:
        actor = vars(self)["actor_network"]
        if self.uses_vmap or isinstance(actor, ActorView):
            return super().prepared_for(batch)
        declared = {*actor.in_keys, self.tensor_keys.action}
        wanted = [key for network in self.networks().values() for key in network.in_keys]
        extra = [key for key in dict.fromkeys(wanted) if key not in declared]
        if not extra and not self.recurrence and not _holds_rnn(actor):
            return super().prepared_for(batch)
        return self._with_actor_view(batch, extra)

    @contextmanager
    def _with_actor_view(
        self, batch: TensorDictBase, extra: list[NestedKey]
    ) -> Iterator[TensorDictBase]:
        own = vars(self)
        actor = own["actor_network"]
        with super().prepared_for(batch) as batch:
            present = [key for key in extra if key in batch]
            own["actor_network"] = ActorView(actor, [*actor.in_keys, *present], self)
            try:
                yield batch
            finally:
                own["actor_network"] = actor

    def repeats_steps(self, module: nn.Module, data: TensorDictBase) -> bool:
        return False


class RepeatsSteps(SelectsByActorKeys):
    """For CQL, which scores ``num_random`` actions at each step by repeating it along time.

    An RNN would read a, a, a, b, b, b as one sequence. Here it reads a, b three times.
    """

    num_random: int
    steps: int | None = None

    @contextmanager
    def prepared_for(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        before, self.steps = self.steps, batch.shape[-1] if batch.ndim else None
        try:
            with super().prepared_for(batch) as batch:
                yield batch
        finally:
            self.steps = before

    def repeats_steps(self, module: nn.Module, data: TensorDictBase) -> bool:
        repeated = self.steps is not None and data.shape[-1] == self.steps * self.num_random
        return repeated and _holds_rnn(module)

    def call_on_sequences(
        self, call: Callable[[TensorDictBase], TensorDictBase], module: nn.Module, data: Any
    ) -> TensorDictBase:
        if not self.repeats_steps(module, data):
            return call(data)
        copies = data.unflatten(-1, (self.steps, self.num_random)).unbind(-1)
        results = [call(copy.contiguous()) for copy in copies]
        return torch.stack(results, -1).flatten(-2, -1)


def _holds_rnn(module: nn.Module) -> bool:
    return any(isinstance(part, nn.RNNBase) for part in module.modules())
