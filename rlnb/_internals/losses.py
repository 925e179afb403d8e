"""The private names of torch, tensordict and TorchRL that the losses rely on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torchrl.objectives import LossModule, utils
from torchrl.objectives.value import TD0Estimator, TD1Estimator, TDLambdaEstimator

from rlnb._internals.methods import Methods

# TorchRL's losses keep their vmapped networks under these names. For each: the network, the
# mapped dimension of the data (the parameters are always mapped on 0), and the method called.
VMAP_ATTRIBUTES: dict[str, tuple[str, int | None, str | None]] = {
    "_vmap_qnetworkN0": ("qvalue_network", None, None),
    "_vmap_qnetwork00": ("qvalue_network", 0, None),
    "_vmap_qvalue_networkN0": ("qvalue_network", None, None),
    "_vmap_qvalue_network00": ("qvalue_network", 0, None),
    "_vmap_actor_network00": ("actor_network", 0, None),
    "_vmap_getdist": ("actor_network", 0, "get_dist_params"),
    "qvalue_vmap": ("qvalue_network", None, None),
    "oracle_qvalue_vmap": ("oracle_qvalue_network", None, None),
}


def select_action_value(space: str, action: Tensor, q: Tensor, keepdim: bool = False) -> Tensor:
    return utils._select_action_value(space, action, q, keepdim)


def torchrl_vmap(*args: Any, **kwargs: Any) -> Any:
    return utils._vmap_func(*args, **kwargs)


def builds_own_vmap(loss: Any) -> bool:
    """Whether a user's code, not TorchRL's, decides what the loss's vmapped networks compute."""
    homes = {base.__module__ for base in type(loss).__mro__ if base is not LossModule}
    inherits = any(home.startswith("torchrl.objectives.") for home in homes)
    return not (inherits and loss._make_vmap.__module__.startswith("torchrl."))


def copy_params(params: TensorDictParams, copy: Callable[[Tensor], Tensor]) -> TensorDictParams:
    """A ``TensorDictParams`` like ``params`` whose leaves are exactly what ``copy`` returns."""
    result = TensorDictParams(params._param_td.apply(copy, filter_empty=False), no_convert="skip")
    result.no_convert = params.no_convert
    result.training = params.training
    if "uninitialized_keys" in params.__dict__:
        result.uninitialized_keys = set(params.uninitialized_keys)
    return result


def drop_caches(state: dict[str, Any]) -> dict[str, Any]:
    """A loss's attributes, less the detached views of its parameters that it rebuilds at need."""
    return {name: value for name, value in state.items() if not name.startswith("_cache")}


def reduce_loss(loss: Any, values: Tensor, batch: TensorDictBase) -> Tensor:
    """Applies the loss's reduction, with the masks and priority weights found in ``batch``."""
    return loss._reduce_loss(values, batch, weights=loss._maybe_get_priority_weight(batch))


def weighting_keys(loss: Any) -> tuple[Any, ...]:
    """The entries of a batch that ``reduce_loss`` may read."""
    return *loss._loss_mask_keys(), loss.tensor_keys.priority_weight


def current_alpha(loss: Any) -> Tensor:
    """The entropy coefficient of a SAC loss, clamped to its bounds and detached."""
    return loss._alpha


def without_nan_observations(estimator: Any, batch: TensorDictBase, keys: list[Any]) -> Any:
    """``batch``, or a copy in which each NaN under "next" is replaced from the root."""
    return estimator._sanitize_next_obs_nan(batch, keys)


def split_into_chunks(estimator: Any, data: TensorDictBase) -> Iterator[TensorDictBase]:
    return iter(estimator._split_value_net_input(data))


class CastsAndLoads:
    """Mixed into a module, runs each cast inside ``casting``, and ``before_loading`` at each load.

    Both also hold when the module's parent is the one that is cast or loaded.
    """

    casting: Callable[..., AbstractContextManager[None]]
    before_loading: Callable[..., None]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.before_loading(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        with self.casting():
            return super()._apply(*args, **kwargs)  # type: ignore[misc]


class ValuePair:
    """Mixed into a value estimator, sends the call that TorchRL vmaps to ``value_pair``."""

    value_network: Any
    value_pair: Callable[..., tuple[Tensor, Tensor]]

    def _call_value_nets(
        self,
        data: TensorDictBase,
        params: TensorDictBase | None,
        next_params: TensorDictBase | None,
        single_call: bool,
        value_key: Any,
        detach_next: bool,
        vmap_randomness: str = "error",
        *,
        value_net: nn.Module | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        if single_call or vmap_randomness == "same":
            return super()._call_value_nets(  # type: ignore[misc]
                data,
                params,
                next_params,
                single_call,
                value_key,
                detach_next,
                vmap_randomness,
                value_net=value_net,
            )
        module = self.value_network if value_net is None else value_net
        value, next_value = self.value_pair(module, data, params, next_params, value_key)
        return value, next_value.detach() if detach_next else next_value, None


def noise_by_training_mode(layer: Any) -> Callable[[], None]:
    """A `NoisyLinear` asks the exploration type, which a loss sets. Returns the way back."""
    before, layer._use_exploration_type = layer._use_exploration_type, False
    return lambda: setattr(layer, "_use_exploration_type", before)


def methods_of_loss(kind: type) -> Methods:
    """What a loss's fast path stands in for: its own methods, and its value estimators'."""
    helpers = "_reduce_loss _maybe_get_priority_weight"
    own = [name for name, each in vars(kind).items() if isinstance(each, FunctionType)]
    own = [name for name in own if not name.startswith("__")]
    estimators = TD0Estimator, TD1Estimator, TDLambdaEstimator
    return Methods({kind: " ".join([*own, helpers])} | dict.fromkeys(estimators, "value_estimate"))
