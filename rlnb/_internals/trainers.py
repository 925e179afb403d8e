"""The private parts of TorchRL's `Trainer`: its lists of hooks."""

from typing import Any

from torchrl.trainers import trainers
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

from rlnb._internals.methods import Methods

Hook = tuple[Any, dict[str, Any]]  # a function, and the keywords that it was registered with

# What `rlnb.trainers` stands in for.
STEP_METHODS = Methods(
    {
        trainers.Trainer: "compute_loss _post_loss_hook _process_loss_hook _optimizer_hook",
        trainers.OptimizerHook: "__call__ _grad_clip",
        trainers.DefaultOptimizationStepper: "step _compute_and_clip_grad_norm",
        TD3OptimizationStepper: "step",
    }
)
TRAINER_METHODS = "compute_loss", "_post_loss_hook", "_process_loss_hook", "_optimizer_hook"


def hooks_of(trainer: Any, stage: str) -> list[Hook]:
    """Without TorchRL's stopwatch around each, since a clock cannot be recorded."""
    return [(timed.__wrapped__, options) for timed, options in getattr(trainer, f"_{stage}_ops")]


def step_with_hooks(trainer: Any, batch: Any) -> Any:
    """What a trainer without a stepper does for one batch."""
    terms = trainer.loss_module(batch)
    trainer._post_loss_hook(batch)
    return trainer._optimizer_hook(trainer._process_loss_hook(batch, terms))


def count_update(stepper: TD3OptimizationStepper) -> int:
    stepper._update_counter += 1
    return stepper._update_counter
