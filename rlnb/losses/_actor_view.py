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

    def __init__(self, actor: nn.Module, in_keys: list[NestedKey], loss: Any) -> None:
        state = {"__dict__": vars(actor), "actor": actor, "in_keys": in_keys, "loss": loss}
        for name, value in state.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        # Not `self.actor`: until that slot is filled, it would lead back here.
        return getattr(object.__getattribute__(self, "actor"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.actor(*args, **kwargs)

    def get_dist(self, data: TensorDictBase) -> Any:
        return self.loss.distribution_of(self.actor, data)


class ViewsActor(NonFunctionalLoss):
    """On the general path, TorchRL's code gets an `ActorView` in place of the actor."""

    def distribution_of(self, actor: Any, data: TensorDictBase) -> Any:
        return actor.get_dist(data)

    def extra_keys(self, actor: Any) -> list[NestedKey] | None:
        """The inputs that the view is to declare besides the actor's, or None for no view."""
        return []

    def prepared_for(self, batch: TensorDictBase) -> AbstractContextManager[TensorDictBase]:
        actor = vars(self)["actor_network"]
        extra = None if self.uses_vmap or isinstance(actor, ActorView) else self.extra_keys(actor)
        return super().prepared_for(batch) if extra is None else self._with_actor_view(batch, extra)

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


class SelectsByActorKeys(ViewsActor):
    """For losses that keep only ``actor.in_keys`` of the batch, and then call a critic on that.

    Whatever the critic alone reads is lost there: "is_init" and the state, if it is recurrent.
    """

    def extra_keys(self, actor: Any) -> list[NestedKey] | None:
        declared = {*actor.in_keys, self.tensor_keys.action}
        wanted = [key for network in self.networks().values() for key in network.in_keys]
        extra = [key for key in dict.fromkeys(wanted) if key not in declared]
        return extra if extra or self.recurrence or _holds_rnn(actor) else None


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

    def distribution_of(self, actor: Any, data: TensorDictBase) -> Any:
        if not self.repeats_steps(actor, data):
            return actor.get_dist(data)
        params = self.call_on_sequences(actor.get_dist_params, actor, data)
        return actor.build_dist_from_params(params)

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
