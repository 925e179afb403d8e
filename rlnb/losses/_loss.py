"""The base of rlnb's losses: TorchRL's own code, with vmap replaced by regular calls."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives.value import ValueEstimatorBase

from rlnb._internals.losses import VMAP_ATTRIBUTES, methods_of_loss
from rlnb.losses._base import NonFunctional
from rlnb.losses._ensembles import MappedNetwork, keeps_closure
from rlnb.losses._estimators import convert_estimator
from rlnb.losses._layers import mend_layers, restore
from rlnb.losses._switch import unchanged
from rlnb.losses._terminal_steps import networks_of, terminal_steps_mended
from rlnb.versions import untried


class NonFunctionalLoss(NonFunctional):
    """Mixed in ahead of a TorchRL loss. Its stacked ``*_params`` stay the only real weights."""

    uses_vmap = False
    fast_path: Any = None  # a subclass of `Update`, whose methods are tried before TorchRL's

    def __init__(self, *args: Any, functional: bool = False, **kwargs: Any) -> None:
        _check_switch(functional)
        vars(self)["uses_vmap"] = functional or untried() is not None
        super().__init__(*args, **kwargs)
        self.finish_conversion()

    @property
    def functional(self) -> bool:
        """Whether the loss computes as TorchRL does, with vmap. It can be set at any time."""
        return self.uses_vmap

    @functional.setter
    def functional(self, value: bool) -> None:
        _check_switch(value)
        self.use_vmap(value)

    def use_vmap(self, value: bool) -> None:
        """Sets ``functional``, even in a loss where that name has another meaning, as in PPO."""
        self.uses_vmap = value or untried() is not None
        self._convert_estimators(self.children())  # type: ignore[attr-defined]

    def finish_conversion(self) -> None:
        own = vars(self)
        for name in VMAP_ATTRIBUTES:
            if name in own and not keeps_closure(self, own[name]):
                del own[name]
        super().finish_conversion()

    def __setattr__(self, name: str, value: Any) -> None:
        # TorchRL builds an estimator at first use, or whenever asked to, so it is converted here.
        super().__setattr__(name, value)
        self._convert_estimators([value])

    def _convert_estimators(self, candidates: Iterable[Any]) -> None:
        for value in () if self.uses_vmap else candidates:
            if isinstance(value, ValueEstimatorBase) and value.value_network is not None:
                convert_estimator(value)

    def prepared_for(self, batch: TensorDictBase) -> AbstractContextManager[TensorDictBase]:
        if self.uses_vmap:
            return unchanged(batch)
        return self._mended(batch)

    @contextmanager
    def _mended(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        bootstraps = "qvalue_network" in vars(self) or "value_network" in vars(self)
        flags = terminal_steps_mended(self, batch) if bootstraps else unchanged(batch)
        undo = mend_layers(networks_of(self), batch, noise=True)
        try:
            with flags as batch, super().prepared_for(batch) as batch:
                yield batch
        finally:
            restore(undo)

    def call_on_sequences(
        self, call: Callable[[TensorDictBase], TensorDictBase], module: nn.Module, data: Any
    ) -> TensorDictBase:
        """Calls an ensemble. A loss that scrambles the order of time puts it right here."""
        return call(data)

    def convert_to_functional(
        self, module: Any, module_name: str, *args: Any, **kwargs: Any
    ) -> None:
        """As in TorchRL, but a frozen parameter keeps its values and stays frozen."""
        frozen = _frozen_parameters(module if isinstance(module, list | tuple) else [module])
        super().convert_to_functional(module, module_name, *args, **kwargs)  # type: ignore[misc]
        children = dict(self.named_children())  # type: ignore[attr-defined]
        source = children[f"{module_name}_params"]
        target = children.get(f"target_{module_name}_params")
        for key, values in frozen.items():
            stacked = source.get(key)
            if isinstance(stacked, nn.Parameter) and not any(stacked is value for value in values):
                stacked.requires_grad_(False).copy_(torch.stack(tuple(values)))
                if target is not None:
                    target.get(key).data.copy_(stacked)  # an updater takes a write for a load

    def get_stateful_net(self, *args: Any, **kwargs: Any) -> nn.Module:
        with self._as_functional():
            return super().get_stateful_net(*args, **kwargs)  # type: ignore[misc]

    def from_stateful_net(self, *args: Any, **kwargs: Any) -> None:
        with self._as_functional():
            super().from_stateful_net(*args, **kwargs)  # type: ignore[misc]

    @contextmanager
    def _as_functional(self) -> Iterator[None]:
        """TorchRL takes ``functional=False`` to mean that there are no ``*_params``."""
        before, self.uses_vmap = self.uses_vmap, True
        try:
            yield
        finally:
            self.uses_vmap = before


for _name, _call in VMAP_ATTRIBUTES.items():
    setattr(NonFunctionalLoss, _name, MappedNetwork(_name, *_call))

# For each TorchRL loss that rlnb has a class for, that class.
COUNTERPARTS: dict[type, type] = {}


def counterpart(cls: Any) -> Any:
    """Registers an rlnb loss, and gives it its TorchRL base's signature, with ``functional``.

    Each term that its ``fast_path`` has is then tried before TorchRL's method of the same name.
    """
    base = cls.__bases__[-1]
    COUNTERPARTS[base] = cls
    if cls.fast_path:
        cls.fast_path.stands_in_for = methods_of_loss(base)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)

    theirs = inspect.signature(base.__init__)
    ours = inspect.signature(NonFunctionalLoss.__init__).parameters["functional"]
    vars(__init__)["__signature__"] = theirs.replace(parameters=[*theirs.parameters.values(), ours])
    cls.__init__ = __init__
    for name in vars(cls.fast_path) if cls.fast_path else ():
        if name == "forward" or name.endswith("_loss"):
            setattr(cls, name, cls.fast_path.before(getattr(cls, name), name))
    return cls


def _check_switch(value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"functional must be True or False, not {value!r}.")


def _frozen_parameters(modules: Any) -> dict[tuple[str, ...], list[nn.Parameter]]:
    """By key, the frozen parameters of the members of an ensemble."""
    frozen: dict[tuple[str, ...], list[nn.Parameter]] = {}
    for module in modules:
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                frozen.setdefault(tuple(name.split(".")), []).append(parameter)
    for key, values in frozen.items():
        if len(values) != len(modules):
            raise ValueError(
                f"{'.'.join(key)} is frozen in some critics and not in others, but they share one "
                "stacked parameter. Freeze it in all of them or in none."
            )
    return frozen
