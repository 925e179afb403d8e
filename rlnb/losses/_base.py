"""What a TorchRL loss or value estimator gains when it becomes non-functional."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictParams, dispatch
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.value import ValueEstimatorBase

from rlnb._internals.losses import CastsAndLoads, copy_params, drop_caches
from rlnb._internals.modules import children_of
from rlnb.losses._switch import general_path, unchanged
from rlnb.losses.recurrent import Recurrence

_LIBRARIES = {"rlnb", "torchrl", "tensordict", "torch", "abc", "builtins", "typing"}


def is_network(thing: object) -> bool:
    is_module = isinstance(thing, TensorDictModuleBase)
    return is_module and not isinstance(thing, LossModule | ValueEstimatorBase)


class NonFunctional(CastsAndLoads):
    """Mixed in ahead of a loss or estimator class. It adds no parameter and no buffer."""

    recurrence: Recurrence
    tensor_keys: Any
    may_be_loaded = False  # an updater asks, where it cannot tell a load from a broadcast

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Puts on the general path each method that calls networks and is not rlnb's own."""
        super().__init_subclass__(**kwargs)
        for name in filter(_calls_networks, dir(cls)):
            owner = next(base for base in cls.__mro__ if name in vars(base))
            method = vars(owner)[name]
            if inspect.isfunction(method) and not owner.__module__.startswith("rlnb.losses."):
                # tensordict's `dispatch` leaves this mark on a method that also takes keywords.
                by_keywords = hasattr(method, "__signature__")
                wrapped = general_path(method, (owner, name))
                setattr(cls, name, dispatch(wrapped) if by_keywords else wrapped)
        if issubclass(cls, TensorDictModuleBase):
            # tensordict turns a class's lists of keys into properties when it makes the first
            # instance of that very class, and `select_out_keys` needs them so.
            for name in ("in_keys", "out_keys"):
                if isinstance(keys := getattr(cls, name, None), list):
                    setattr(cls, name, list(keys))
            TensorDictModuleBase.__new__(cls)

    def finish_conversion(self) -> None:
        """Runs once, after the constructor or in ``non_functional``."""
        self.recurrence = Recurrence(self.networks().values())

    def networks(self: Any) -> dict[str, Any]:
        """By name, the networks that this object calls. Most are hidden from ``children()``."""
        attributes = {**vars(self), **children_of(self)}
        return {name: module for name, module in attributes.items() if is_network(module)}

    def prepared_for(self, batch: TensorDictBase) -> AbstractContextManager[TensorDictBase]:
        """A context in which TorchRL's own code gets ``batch`` right."""
        if not self.recurrence:
            return unchanged(batch)
        self.recurrence.action_key = getattr(self.tensor_keys, "action", "action")
        # TorchRL's and rlnb's code never reads the state that an RNN writes. A user's may.
        homes = {base.__module__.partition(".")[0] for base in type(self).__mro__}
        return self.recurrence.running(batch, states=not homes <= _LIBRARIES)

    def train(self, mode: bool = True) -> Any:
        result = super().train(mode)  # type: ignore[misc]
        for network in self.networks().values():
            network.train(mode)
        return result

    @contextmanager
    def casting(self: Any) -> Iterator[None]:
        """A cast copies each tensor alone, which would cut a critic off from its shared trunk."""
        aliases = _aliases(self)
        yield
        _tie(_by_buffer(self, aliases))

    def before_loading(self: Any, state: dict[str, Any], prefix: str) -> None:
        """Nothing can be written to the views of a shared trunk. It is loaded with the actor."""
        aliases, self.may_be_loaded = _aliases(self), True
        for name, buffer in self.named_buffers():
            if name in aliases and prefix + name in state:
                state[prefix + name] = buffer

    def __getstate__(self: Any) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {**drop_caches(state), "aliases": _by_buffer(self, _aliases(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state, may_be_loaded=True)
        _tie(state.pop("aliases"))
        super().__setstate__(state)  # type: ignore[misc]

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        # A TensorDict ignores the memo. Left to itself, it would give the copy's actor and the
        # copy's `actor_network_params` two different sets of weights.
        for child in children_of(self).values():
            if isinstance(child, TensorDictParams) and id(child) not in memo:
                memo[id(child)] = copy_params(child, lambda tensor: deepcopy(tensor, memo))
        result = memo[id(self)] = object.__new__(type(self))
        result.__setstate__(deepcopy(self.__getstate__(), memo))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A class made by `derived_class` has no name that pickle could import.
        bases = vars(type(self)).get("derived_from")
        maker: Callable[..., Any] = _blank_derived if bases else object.__new__
        return maker, bases or (type(self),), self.__getstate__()


@cache
def derived_class(*bases: type) -> type:
    """The class that ``non_functional`` gives to an object that rlnb has no class for."""
    original = next(base for base in bases if not issubclass(base, NonFunctional))
    mixin = next(base for base in bases if issubclass(base, NonFunctional))
    namespace: dict[str, Any] = {"derived_from": bases, "__module__": __name__}
    if hasattr(mixin, "functional"):
        # To PPO, A2C and REINFORCE `functional` says where the weights are, which does not change.
        owner = next(base for base in original.__mro__ if "functional" in vars(base))
        theirs = owner is not LossModule and owner.__module__.startswith("torchrl.")
        namespace["functional"] = vars(owner)["functional"] if theirs else mixin.functional
    return type(original)(original.__name__, bases, namespace)  # type: ignore[misc]


def _blank_derived(*bases: type) -> Any:
    return object.__new__(derived_class(*bases))


def _calls_networks(name: str) -> bool:
    public_loss = name.endswith("loss") and not name.startswith(("_", "alpha", "reduce"))
    return public_loss or name in ("forward", "value_estimate", "compute_target")


def _aliases(loss: nn.Module) -> dict[str, Tensor]:
    """By the buffer's name, each parameter that a buffer is a view of: a critic's shared trunk."""
    owners = {p.data_ptr(): p for p in loss.parameters() if _has_address(p)}
    buffers = ((name, buffer) for name, buffer in loss.named_buffers() if _has_address(buffer))
    return {name: owners[b.data_ptr()] for name, b in buffers if b.data_ptr() in owners}


def _has_address(tensor: Tensor) -> bool:
    """Lazy, sparse, sharded, empty and meta tensors have none."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return plain and tensor.data_ptr() != 0


def _tie(aliases: list[tuple[Tensor, Tensor]]) -> None:
    for alias, parameter in aliases:
        alias.data = parameter.data.expand_as(alias)


def _by_buffer(loss: nn.Module, aliases: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(buffer, aliases[name]) for name, buffer in loss.named_buffers() if name in aliases]
