"""The private names that `rlnb.GAE` needs."""

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from tensordict.nn import dispatch
from torchrl.objectives.value import GAE, advantages

__all__ = ["gae_methods_with"]


def gae_methods_with(loop: Callable[..., Any], vectorized: Callable[..., Any]) -> tuple[Any, Any]:
    """TorchRL's `GAE.forward` and `GAE.value_estimate`, calling these two for the recursion.

    Both methods look their recursion up by name, and offer no hook. These are the same code with
    a namespace of its own, so TorchRL's module and class stay as they are.
    """
    namespace = vars(advantages) | {
        "generalized_advantage_estimate": loop,
        "vec_generalized_advantage_estimate": vectorized,
    }
    del namespace["__name__"]  # torch.compile would look the names up in the module of that name

    def rebound(method: Any) -> Any:
        bare = inspect.unwrap(method)
        copy = FunctionType(bare.__code__, namespace, None, bare.__defaults__, bare.__closure__)
        copy.__kwdefaults__, copy.__module__ = bare.__kwdefaults__, __name__
        return copy

    forward = advantages._self_set_grad_enabled(dispatch(rebound(GAE.forward)))
    return advantages._self_set_skip_existing(forward), rebound(GAE.value_estimate)
