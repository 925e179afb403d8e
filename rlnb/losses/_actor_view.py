"""Mending the losses that choose a critic's inputs by the actor's keys, or that repeat steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

    @contextmanager
    def prepared_for(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        own = vars(self)
        actor = own["actor_network"]
        with super().prepared_for(batch) as batch:
            if self.uses_vmap or isinstance(actor, ActorView):
                yield batch
                return
            wanted = [key for network in self.networks().values() for key in network.in_keys]
            declared = {*actor.in_keys, self.tensor_keys.action}
            extra = [key for key in dict.fromkeys(wanted) if key not in declared and key in batch]
            own["actor_network"] = ActorView(actor, [*actor.in_keys, *extra], self)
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
        return repeated and any(isinstance(part, nn.RNNBase) for part in module.modules())

    def call_on_sequences(
        self, call: Callable[[TensorDictBase], TensorDictBase], module: nn.Module, data: Any
    ) -> TensorDictBase:
        if not self.repeats_steps(module, data):
            return call(data)
        copies = data.unflatten(-1, (self.steps, self.num_random)).unbind(-1)
        results = [call(copy.contiguous()) for copy in copies]
        return torch.stack(results, -1).flatten(-2, -1)
