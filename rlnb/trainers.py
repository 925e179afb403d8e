"""`capture_trainer`: `capture` for TorchRL's trainers, which have no update function to decorate.

TorchRL's own steps cannot be recorded: they read the norm of the gradient into Python, and count
and set priorities in between. So each is split here, into an update of tensors and the rest.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.trainers import trainers
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

from rlnb._internals import trainers as private
from rlnb._internals.rollouts import overridden
from rlnb.explaining import Explanation, Reason, explain
from rlnb.recording import capture
from rlnb.versions import outdated

__all__ = ["capture_trainer"]

AnyTrainer = TypeVar("AnyTrainer", bound=trainers.Trainer)


def capture_trainer(trainer: AnyTrainer, *, compile: bool = False) -> AnyTrainer:
    """Record and replay the optimization step of a TorchRL `Trainer`, in place. Returns it.

    Hooks, logging and checkpoints work as before, and so training gives the same weights. A stepper
    that rlnb does not know runs unchanged. `rlnb.explain(trainer)` says what was replayed.

    Args:
        trainer: a `Trainer`, or one of TorchRL's trainers for an algorithm.
        compile: as for `rlnb.capture`.
    """
    if not isinstance(trainer, trainers.Trainer):
        raise TypeError(
            f"capture_trainer takes a TorchRL Trainer, not {type(trainer).__name__}. "
            "For a function, use rlnb.capture."
        )
    stepper = trainer.optimization_stepper
    if isinstance(stepper, CapturedStepper):
        stepper = stepper.original
    if _obstacle(trainer, stepper) is None:
        # It is not registered, so a checkpoint holds what it held before.
        trainer.optimization_stepper = CapturedStepper(stepper, compile)
    return trainer


def _obstacle(trainer: Any, stepper: Any) -> Reason | None:
    if reason := outdated(private.STEP_METHODS):
        return reason
    cure = "Put rlnb.capture around the part that computes the loss and steps the optimizer."
    if trainer.learner_backend != "local":
        return Reason("learner_backend", "The updates run in other processes.")
    if method := overridden(trainer, trainers.Trainer, private.TRAINER_METHODS):
        return Reason(type(trainer).__name__, f"It has its own {method}.", cure)
    if stepper is not None and (type(stepper) not in _UPDATES or "step" in vars(stepper)):
        return Reason(type(stepper).__name__, "rlnb does not know this stepper's step.", cure)
    return None


class Descent(NamedTuple):
    """One step of one optimizer. As an argument, all of it is checked before each replay."""

    optimizer: Any
    parameter_ids: tuple[int, ...]
    clips_norm: bool
    limit: float | None
    terms: tuple[str, ...] | None = None  # None for all whose names begin with "loss"

    @classmethod
    def of(cls, trainer: Any, optimizer: Any, terms: Any = None) -> "Descent":
        ids = tuple(map(id, _parameters(optimizer)))
        terms = None if terms is None else tuple(sorted(terms))
        return cls(optimizer, ids, trainer.clip_grad_norm, trainer.clip_norm, terms)


def _parameters(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _descend(total: Tensor, how: Descent, measures: bool = True, **zeroing: bool) -> Any:
    """Returns the norm of the gradient before it was clipped."""
    total.backward()
    parameters, norm = _parameters(how.optimizer), None
    if how.clips_norm and how.limit is not None:
        norm = nn.utils.clip_grad_norm_(parameters, how.limit)
    else:
        if measures:
            squares = (each.grad.pow(2).sum() for each in parameters if each.grad is not None)
            norm = torch.as_tensor(sum(squares)).sqrt()
        if how.limit is not None:
            nn.utils.clip_grad_value_(parameters, how.limit)
    how.optimizer.step()
    how.optimizer.zero_grad(**zeroing)
    return norm


def _minimize(terms: TensorDictBase, how: Descent, norm_key: str) -> None:
    wanted = how.terms or [name for name in terms.keys() if name.startswith("loss")]  # noqa: SIM118
    total: Any = sum(term for name, term in terms.items() if name in wanted)
    terms[norm_key] = _descend(total, how).to("cpu", torch.get_default_dtype())


def default_update(loss: Any, batch: TensorDictBase, how: Descent) -> TensorDictBase:
    _minimize(terms := loss(batch), how, "grad_norm")
    return terms.detach()


def td3_update(
    loss: Any, batch: TensorDictBase, critic: Descent, actor: Descent | None, set_to_none: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the critics' loss, the actor's, and the largest TD error of each row."""
    critic_loss, notes = loss.value_loss(batch)
    _descend(critic_loss, critic, measures=False, set_to_none=set_to_none)
    actor_loss = critic_loss.new_zeros(())
    if actor is not None:
        actor_loss = loss.actor_loss(batch)[0]
        _descend(actor_loss, actor, measures=False, set_to_none=set_to_none)
    return critic_loss.detach(), actor_loss.detach(), notes["td_error"].detach().amax(0)


def hooked_update(
    loss: Any, batch: TensorDictBase, after_loss: list[Any], on_terms: list[Any], last: list[Any]
) -> TensorDictBase:
    """The step of a trainer without a stepper. Your hooks of these three stages are part of it."""
    terms, seen = loss(batch), batch
    for hook, options in after_loss:
        seen = _result_or(hook(seen, **options), seen)
    for hook, options in on_terms:
        terms = _result_or(hook(batch, terms, **options), terms)
    for index, each in enumerate(last):
        if isinstance(each, Descent):
            _minimize(terms, each, f"grad_norm_{index}")
        else:
            hook, options, *clipping = each
            terms = _result_or(hook(terms, *clipping, index, **options), terms)
    return terms.detach()


def _result_or(result: Any, given: TensorDictBase) -> TensorDictBase:
    return result if isinstance(result, TensorDictBase) else given


_UPDATES: dict[type, Callable[..., Any]] = {
    type(None): hooked_update,
    trainers.DefaultOptimizationStepper: default_update,
    TD3OptimizationStepper: td3_update,
}


class CapturedStepper(trainers.OptimizationStepper):
    """Takes the place of a trainer's `original` stepper, which may be None and keeps the state."""

    def __init__(self, original: Any, compile: bool) -> None:
        update = capture(_UPDATES[type(original)], compile=compile)
        self.__dict__.update(original=original, update=update)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.original is None else self.original.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.original is not None:
            self.original.load_state_dict(state_dict)

    def step(self, trainer: Any, sub_batch: TensorDictBase) -> TensorDictBase:
        original = self.original
        is_known = _obstacle(trainer, original) is None
        if original is None:
            return (self._with_hooks if is_known else private.step_with_hooks)(trainer, sub_batch)
        if is_known and isinstance(original, TD3OptimizationStepper):
            return self._td3(trainer, sub_batch)
        if not is_known or trainer.optimizer is None:
            return original.step(trainer, sub_batch)
        how = Descent.of(trainer, trainer.optimizer, original.loss_components)
        return self.update(trainer.loss_module, sub_batch, how)

    def _with_hooks(self, trainer: Any, batch: TensorDictBase) -> TensorDictBase:
        stages = "post_loss", "process_loss", "optimizer"
        after_loss, on_terms, last = map(partial(private.hooks_of, trainer), stages)
        # Nothing in the update reads the priorities, so they may as well be set after it.
        postponed: list[private.Hook] = []
        while after_loss and not on_terms and _sets_priorities(after_loss[-1][0]):
            postponed.insert(0, after_loss.pop())
        steps = [
            Descent.of(trainer, hook.optimizer, hook.loss_components)
            if type(hook) is trainers.OptimizerHook
            else (hook, options, trainer.clip_grad_norm, trainer.clip_norm)
            for hook, options in last
        ]
        terms = self.update(trainer.loss_module, batch, after_loss, on_terms, steps)
        for hook, options in postponed:
            hook(batch, **options)
        return terms

    def _td3(self, trainer: Any, batch: TensorDictBase) -> TensorDictBase:
        td3, loss = self.original, trainer.loss_module
        trains_actor = private.count_update(td3) % td3.policy_update_delay == 0
        critic = Descent.of(trainer, td3.optimizer_critic)
        actor = Descent.of(trainer, td3.optimizer_actor) if trains_actor else None
        *losses, error = self.update(loss, batch, critic, actor, td3.zero_grad_set_to_none)
        buffer = getattr(trainer, "replay_buffer", None)
        if buffer is not None and hasattr(buffer, "update_tensordict_priority"):
            batch.set(getattr(loss.tensor_keys, "priority", "td_error"), error)
            buffer.update_tensordict_priority(batch)
        return TensorDict(dict(zip((td3.critic_loss_key, td3.actor_loss_key), losses, strict=True)))


def _sets_priorities(hook: Any) -> bool:
    return getattr(hook, "__func__", None) is trainers.ReplayBufferTrainer.update_priority


@explain.register(trainers.Trainer)
def _explain_trainer(trainer: Any) -> Explanation:
    name, stepper = type(trainer).__name__, trainer.optimization_stepper
    is_captured = isinstance(stepper, CapturedStepper)
    reason = _obstacle(trainer, stepper.original if is_captured else stepper)
    if reason is None and is_captured:
        return replace(explain(stepper.update), subject=name)
    cure = "Call rlnb.capture_trainer(trainer)."
    return Explanation(name, False, (reason or Reason(name, "It is not captured.", cure),))
