"""The decorators that keep the two forms of a loss apart."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

from tensordict import TensorDictBase

Method = TypeVar("Method", bound=Callable[..., Any])


def make_non_functional(name: str) -> Callable[[Method], Method]:
    """Runs the method called ``name`` in place of this one when ``self.functional`` is False.

    That method gets the same arguments. It may return ``NotImplemented`` for a call that it does
    not cover, and the decorated method then runs after all.

    Example:
        >>> class Loss:
        ...     functional = False
        ...
        ...     @make_non_functional("_critic_loss_non_functional")
        ...     def critic_loss(self, batch):
        ...         return "vmap"
        ...
        ...     def _critic_loss_non_functional(self, batch):
        ...         return "regular calls"
        >>> Loss().critic_loss(None)
        'regular calls'
    """
    if not isinstance(name, str):
        raise TypeError(
            f"make_non_functional takes the name of a method, not a {type(name).__name__}. "
            'Write @make_non_functional("_critic_loss_non_functional").'
        )

    def decorate(method: Method) -> Method:
        @wraps(method)
        def switch(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.functional:
                result = getattr(self, name)(*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return method(self, *args, **kwargs)

        return cast(Method, switch)

    return decorate


@contextmanager
def unchanged(batch: TensorDictBase) -> Iterator[TensorDictBase]:
    """``nullcontext(batch)``, inside which a graph break would make torch.compile raise."""
    yield batch


def general_path(original: Method, home: tuple[type, str] | None = None) -> Method:
    """Runs one of TorchRL's own methods on a batch, with recurrent networks put right.

    With `home`, a class and a name, it is looked up there at each call: it may be replaced.
    """

    @wraps(original)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        method = original if home is None else getattr(*home)
        if not args and "tensordict" in kwargs:
            args = (kwargs.pop("tensordict"),)
        if not args or not isinstance(args[0], TensorDictBase):
            return method(self, *args, **kwargs)
        with self.prepared_for(args[0]) as batch:
            return method(self, batch, *args[1:], **kwargs)

    return cast(Method, run)
