"""A forward and a backward pass of a loss, by every contender, from the same weights."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import torch
import torchrl.objectives as stock
from tensordict import TensorDictBase
from torch import Tensor, nn

import rlnb
from rlnb.benchmarks import networks
from rlnb.benchmarks import plain_losses as plain
from rlnb.lab import Candidate

Device = torch.device | str
Candidates = dict[str, Candidate]

# Where episodes end differs from batch to batch in training, and a kernel is set up for each shape.
LAYOUTS = 8


def training_pass(
    loss: nn.Module,
    batches: Sequence[TensorDictBase],
    instead: plain.PlainLoss | None = None,
    check: bool = True,
) -> Candidate:
    """Time `loss`, or a plain function of its weights. Its terms and gradients are checked."""
    parameters, turns = dict(loss.named_parameters()), cycle(batches)

    def setup() -> Any:
        for parameter in parameters.values():
            parameter.grad = None
        batch = next(turns)
        return batch.copy() if instead is None else batch.flatten_keys().to_dict()

    def run(batch: Any) -> dict[str, Tensor]:
        output = (instead or loss)(batch)
        terms = {name: value for name, value in output.items() if name.startswith("loss")}
        torch.stack(list(terms.values())).sum().backward()
        return terms

    def result(terms: Mapping[str, Tensor]) -> dict[str, Any]:
        return {**terms, "gradients": {name: p.grad for name, p in parameters.items()}}

    return Candidate(run, setup, result, check)


def _alike(makers: Mapping[str, Callable[[], nn.Module]], device: Device) -> dict[str, nn.Module]:
    """The losses, with the same weights, and with targets that differ from their sources."""
    losses = {name: make().to(device) for name, make in makers.items()}
    for loss in losses.values():
        stock.SoftUpdate(loss, tau=0.005)  # or TorchRL warns that there is no updater
    first, *others = losses.values()
    with torch.no_grad():
        for parameter in first.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    for loss in others:
        loss.load_state_dict(first.state_dict())
    return losses


def sac(
    width: int = 64,
    batch: int = 64,
    critics: int = 2,
    critic: str = "MLP",
    device: Device = "cpu",
) -> Candidates:
    """SAC on MLPs. `critic="custom class"` hides the same MLP behind a user's own `forward`."""
    if critic not in ("MLP", "custom class"):
        raise ValueError(f"critic is 'MLP' or 'custom class', not {critic!r}.")

    def make(loss_class: type, **options: Any) -> nn.Module:
        nets = networks.sac_networks(width, custom=critic != "MLP")
        return loss_class(*nets, num_qvalue_nets=critics, **options)

    makers = {
        "torchrl vmap": lambda: make(stock.SACLoss),
        "torchrl loop": lambda: make(stock.SACLoss, deactivate_vmap=True),
        "rlnb": lambda: make(rlnb.SACLoss),
    }
    losses, batches = _alike(makers, device), [networks.transitions(batch).to(device)]
    weights = losses["torchrl vmap"]
    return {
        **{name: training_pass(loss, batches) for name, loss in losses.items()},
        "floor": training_pass(weights, batches, plain.sac(weights)),
    }


def recurrent_sac(
    width: int = 64,
    batch: int = 16,
    steps: int = 64,
    critics: int = 2,
    resets: float = 0.0,
    cell: str = "LSTM",
    device: Device = "cpu",
) -> Candidates:
    """Discrete SAC on RNNs. TorchRL can vmap only its Python RNN, and loops over the fused one."""

    def make(loss_class: type, python_based: bool = False, **options: Any) -> nn.Module:
        nets = networks.recurrent_networks(width, cell, python_based)
        options |= {"action_space": "categorical", "num_actions": networks.ACTIONS}
        return loss_class(*nets, num_qvalue_nets=critics, **options)

    makers = {
        "torchrl vmap": lambda: make(stock.DiscreteSACLoss, python_based=True),
        "torchrl loop": lambda: make(stock.DiscreteSACLoss, deactivate_vmap=True),
        "rlnb": lambda: make(rlnb.DiscreteSACLoss),
    }
    losses = _alike(makers, device)
    batches = [
        networks.sequences(batch, steps, resets, width, cell).to(device)
        for _ in range(LAYOUTS if resets else 1)
    ]
    weights = losses["torchrl loop"]
    return {
        **{name: training_pass(loss, batches) for name, loss in losses.items()},
        "floor": training_pass(weights, batches, plain.discrete_sac(weights, cell), not resets),
    }
