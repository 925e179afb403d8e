"""SoftUpdate and HardUpdate, with the arguments and state dicts of TorchRL's."""

import re
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torchrl import objectives
from torchrl.objectives.utils import TargetNetUpdater

from rlnb._internals.targets import RULE_METHODS, TORCHRL_STEP_HOOK, mark_updated
from rlnb._internals.tensors import edit_count
from rlnb.targets._pairs import Pairing, pair_loss, pair_modules, target_holders
from rlnb.targets._plan import Plan
from rlnb.targets._precision import float32_copy, is_narrow
from rlnb.targets._traced import Traced, can_trace
from rlnb.versions import untried


class Updater(TargetNetUpdater):
    """What the two updaters share. TorchRL's class is a base only because its trainers check."""

    _plan: Plan | None = None

    def __new__(cls, loss_module: Any = None, *, sync: bool | None = None, **options: Any) -> Any:
        """An untried TorchRL may keep its targets in another way, so its own updater is used."""
        if loss_module is None or not untried() or cls not in (SoftUpdate, HardUpdate):
            return super().__new__(cls)
        keeps = sync is False or (sync is None and _has_loaded_targets(loss_module))
        saved = deepcopy(loss_module.state_dict()) if keeps else None
        updater = getattr(objectives, cls.__name__)(loss_module, **options)
        if saved is not None:
            loss_module.load_state_dict(saved)
        return updater

    def __init__(
        self,
        loss_module: Any,
        source: nn.Module | None,
        target: nn.Module | None,
        sync: bool | None,
    ) -> None:
        _check_networks(loss_module, source, target)
        self.loss_module, self.source, self.target = loss_module, source, target
        plan = self._current_plan()
        if plan.is_empty:
            raise RuntimeError(
                "No target tensor is distinct from its source, so there is nothing to update. "
                + (
                    "Make the target with copy.deepcopy(source)."
                    if loss_module is None
                    else "Build the loss with delay_value, delay_qvalue or delay_actor set to "
                    "True, or train without an updater."
                )
            )
        if sync or (sync is None and not _may_be_loaded(loss_module)):
            plan.copy()
        elif sync is None:  # a target that has been written to, as by a load, is kept
            untouched = [pair for pair in plan.pairs if not edit_count(pair.target, 0)]
            Plan(Pairing(untouched, [])).copy()
        if loss_module is not None:
            for _, holder in target_holders(loss_module):
                if isinstance(holder, objectives.LossModule):
                    mark_updated(holder)
        self.initialized = True

    def __init_subclass__(cls) -> None:
        if TORCHRL_STEP_HOOK in vars(cls):
            raise TypeError(
                f"{cls.__name__} overrides {TORCHRL_STEP_HOOK}, which rlnb's updaters never call. "
                "Override step, or subclass TorchRL's updater."
            )

    def init_(self) -> None:
        """Copy every source into its target."""
        self._current_plan().copy()
        self.initialized = True

    def step(self) -> None:
        """Make one update. Call it after each optimizer step."""
        if name := RULE_METHODS.replaced():
            raise TypeError(
                f"{name} was replaced on TorchRL's class, but rlnb's updaters never call it. "
                "Use TorchRL's updater."
            )
        if not is_dynamo_compiling():
            self._update(self._current_plan)
        elif can_trace(pairs := self._pairing().pairs):
            self._update(lambda: Traced(pairs))
        else:
            self._step_outside_the_graph()

    @torch.compiler.disable
    def _step_outside_the_graph(self) -> None:
        self._update(self._current_plan)

    def _update(self, get_plan: Callable[[], Plan | Traced]) -> None:
        raise NotImplementedError

    def _current_plan(self) -> Plan:
        plan = self._plan
        if plan is None or not plan.is_current():
            with torch.inference_mode(False):  # the plan outlives this call
                plan = self._plan = Plan(self._pairing())
        return plan

    def _pairing(self) -> Pairing:
        if self.source is None or self.target is None:
            return pair_loss(self.loss_module)
        return pair_modules(self.source, self.target)

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the plan would point at copies of the aliases, not at the copied networks.
        return {**vars(self), "_plan": None}


class SoftUpdate(Updater, objectives.SoftUpdate):
    """Polyak averaging: target ← (1 − τ) · target + τ · source, at every ``step``.

    Buffers, such as the statistics of a batch norm, are copied. A half-precision target is
    averaged in float32, in a copy that ``state_dict`` saves.

    Args:
        loss_module: A TorchRL loss with target parameters.
        eps: 1 − τ, the share of the target that is kept. Give either this or ``tau``.
        tau: τ, the share that comes from the source.
        sync: Whether to copy the sources into the targets now. By default a loss's targets are
            kept if they have been loaded from a checkpoint, and all others are copied into.
        source: In place of a loss, the module to follow.
        target: In place of a loss, the module that follows ``source``.
    """

    def __init__(
        self,
        loss_module: objectives.LossModule | None = None,
        *,
        eps: float | None = None,
        tau: float | None = None,
        sync: bool | None = None,
        source: nn.Module | None = None,
        target: nn.Module | None = None,
    ) -> None:
        if eps is None and tau is None:
            raise RuntimeError("Give the rate of the update, such as tau=0.005 or eps=0.995.")
        if eps is not None and tau is not None:
            raise ValueError("Give either tau or eps, not both: eps is 1 - tau.")
        self.eps = _share("eps", eps) if tau is None else 1 - _share("tau", tau)
        if eps is not None and eps < 0.5:
            warnings.warn(
                f"eps={eps} replaces most of the target at each step. Did you mean tau={eps}?",
                stacklevel=2,
            )
        self._precise: dict[str, Tensor] = {}
        Updater.__init__(self, loss_module, source, target, sync)

    @property
    def tau(self) -> float:
        """1 − ``eps``. Either may be set between steps."""
        return 1 - self.eps

    @tau.setter
    def tau(self, value: float) -> None:
        self.eps = 1 - _share("tau", value)

    @property
    def is_planned(self) -> bool:
        """Whether the next step is foreach calls and nothing else, so that a tape can hold it."""
        return self._plan is not None and self._plan.is_current() and self._plan.is_all_foreach

    def _update(self, get_plan: Callable[[], Plan | Traced]) -> None:
        get_plan().average(1 - self.eps, self._precise)

    def init_(self) -> None:
        """Copy every source into its target."""
        super().init_()
        self._precise.clear()

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs beside the state dict of the networks."""
        state: dict[str, Any] = {"initialized": self.initialized}
        names = [name for name in self._narrow_shapes() if name in self._precise]
        if names:
            state["float32_targets"] = {name: self._precise[name].clone() for name in names}
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what this class or TorchRL's has saved."""
        saved = _checked(state_dict).get("float32_targets", {})
        shapes = self._narrow_shapes()
        for name, average in saved.items():
            if shapes.get(name) != average.shape:
                raise ValueError(
                    f"The state holds {name!r} of shape {list(average.shape)}, but there is no "
                    "such half-precision target. Build and cast the networks as they were saved."
                )
        self._precise = {name: float32_copy(x, x.device) for name, x in saved.items()}

    def _narrow_shapes(self) -> dict[str, torch.Size]:
        pairs = self._current_plan().pairs
        return {pair.name: pair.target.shape for pair in pairs if is_narrow(pair.target)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(tau={self.tau:g})"


class HardUpdate(Updater, objectives.HardUpdate):
    """target ← source, buffers included, at every ``value_network_update_interval``-th ``step``.

    The other arguments are those of ``SoftUpdate``.
    """

    def __init__(
        self,
        loss_module: objectives.LossModule | None = None,
        *,
        value_network_update_interval: int = 1000,
        sync: bool | None = None,
        source: nn.Module | None = None,
        target: nn.Module | None = None,
    ) -> None:
        interval = value_network_update_interval
        if not _number("value_network_update_interval", interval) >= 1:
            raise ValueError(f"value_network_update_interval must be at least 1, not {interval}.")
        self.value_network_update_interval = interval
        self.counter = 0
        Updater.__init__(self, loss_module, source, target, sync)

    def _update(self, get_plan: Callable[[], Plan | Traced]) -> None:
        if self.counter + 1 < self.value_network_update_interval:
            self.counter += 1
        else:
            get_plan().copy()
            self.counter = 0

    def state_dict(self) -> dict[str, Any]:
        """The number of steps since the last copy."""
        return {"initialized": self.initialized, "counter": self.counter}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what this class or TorchRL's has saved."""
        self.counter = int(_checked(state_dict).get("counter", self.counter))

    def __repr__(self) -> str:
        interval = self.value_network_update_interval
        return f"{type(self).__name__}(value_network_update_interval={interval})"


def _may_be_loaded(loss: Any) -> bool:
    """DistributedDataParallel writes to every target too. rlnb's losses know of their loads."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return loss is not None and (not is_distributed or getattr(loss, "may_be_loaded", True))


def _has_loaded_targets(loss: nn.Module) -> bool:
    tensors = (*loss.named_parameters(), *loss.named_buffers())
    return any(edit_count(x, 0) for name, x in tensors if re.search(r"target_\w+_params", name))


def _check_networks(loss_module: Any, source: Any, target: Any) -> None:
    usage = "Pass a TorchRL loss, or two modules as source=net, target=target_net"
    if source is None and target is None:
        if not isinstance(loss_module, objectives.LossModule):
            raise TypeError(f"{usage}; got {type(loss_module).__name__}.")
    elif loss_module is not None:
        raise TypeError(f"{usage}, but not both.")
    else:
        for name, module in (("source", source), ("target", target)):
            if not isinstance(module, nn.Module):
                raise TypeError(f"{usage}; {name} is {type(module).__name__}.")


def _number(name: str, value: Any) -> float:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    return float(value)


def _share(name: str, value: Any) -> float:
    share = _number(name, value)
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must be between 0 and 1, not {value}.")
    return share


def _checked(state_dict: Any) -> Mapping[str, Any]:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Pass what state_dict() returned, not {type(state_dict).__name__}.")
    unknown = state_dict.keys() - {"initialized", "counter", "float32_targets"}
    if unknown:
        raise ValueError(
            f"{min(map(str, unknown))!r} is no part of an updater's state. "
            "Load the networks with their own load_state_dict."
        )
    return state_dict
