"""The private names that `rlnb.GAE` needs."""

import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any

import torch
from tensordict.nn import dispatch
from torchrl.objectives.value import GAE, advantages

from rlnb._internals.methods import Methods, is_original

__all__ = ["GAE_METHODS", "gae_methods_with", "is_traced", "time_dim_of"]

GAE_METHODS = Methods({GAE: "forward value_estimate"})


def is_traced(x: torch.Tensor) -> bool:
    """Whether it is under `torch.compile` or `vmap`."""
    return torch.compiler.is_compiling() or torch._C._functorch.is_functorch_wrapped_tensor(x)


def time_dim_of(gae: Any, batch: Any, given: int | None) -> int:
    return gae._get_time_dim(given, batch)


def gae_methods_with(
    loop: Callable[..., Any], vectorized: Callable[..., Any], prepared: Callable[..., Any]
) -> tuple[Any, Any]:
    """TorchRL's `GAE.forward` and `GAE.value_estimate`, calling these two for the recursion.

    Each runs inside `prepared(gae, batch, time_dim)`, on the batch that this context yields.
    Both methods look their recursion up by name, and offer no hook. These are the same code with
    a namespace of its own, so TorchRL's module and class stay as they are.
    """
    namespace = vars(advantages) | {
        "generalized_advantage_estimate": loop,
        "vec_generalized_advantage_estimate": vectorized,
    }
    del namespace["__name__"]  # torch.compile would look the names up in the module of that name

    def rebound(name: str) -> Any:
        bare = inspect.unwrap(getattr(GAE, name))
        copy = FunctionType(bare.__code__, namespace, None, bare.__defaults__, bare.__closure__)
        copy.__kwdefaults__, copy.__module__ = bare.__kwdefaults__, __name__
        if not is_original(GAE, name):  # it was replaced before rlnb was imported
            copy = getattr(GAE, name)

        @wraps(copy)
        def method(self: Any, tensordict: Any, *args: Any, **options: Any) -> Any:
            time_dim = args[2] if len(args) > 2 else options.get("time_dim")
            run = getattr(GAE, name) if GAE_METHODS.replaced() else copy
            with prepared(self, tensordict, time_dim) as batch:
                return run(self, batch, *args, **options)

        return method

    forward = advantages._self_set_grad_enabled(dispatch(rebound("forward")))
    return advantages._self_set_skip_existing(forward), rebound("value_estimate")
