"""What stands in for vmap inside TorchRL's own loss code."""

from functools import partial
from typing import Any

from tensordict import TensorDictBase

from rlnb._internals.losses import builds_own_vmap, torchrl_vmap
from rlnb.networks import lower
from rlnb.versions import untried


def call_ensemble(
    module: Any, method: str | None, params: TensorDictBase, data: TensorDictBase, **options: bool
) -> TensorDictBase:
    """What ``vmap(module)(data, params)`` returns, by regular calls."""
    program = lower(module if method is None else getattr(module, method), module)
    outputs = program.ensemble(program.weights(params), params.shape[0], data, **options)
    outputs.pop("_", None)
    result = data.expand(params.shape[0], *data.shape) if options["shared"] else data.copy()
    return result.update(dict(outputs))


def keeps_closure(loss: Any, closure: object) -> bool:
    """Whether a vmapped network may compute something else than `MappedNetwork` would."""
    is_torchrls = getattr(closure, "__module__", "").startswith("torchrl.")
    return not is_torchrls or builds_own_vmap(loss) or untried() is not None


class MappedNetwork:
    """A class attribute that takes the place of one of a loss's vmapped networks.

    TorchRL stores each as a closure over the module, which can be neither pickled nor copied.
    This builds the call from the loss that asks for it, so a copy calls its own critic.
    """

    def __init__(self, name: str, network: str, in_dim: int | None, method: str | None) -> None:
        self.name, self.network, self.in_dim, self.method = name, network, in_dim, method

    def __get__(self, loss: Any, owner: type | None = None) -> Any:
        if loss is None:
            return self
        return vars(loss)[self.name] if self.name in vars(loss) else partial(self, loss)

    def __set__(self, loss: Any, closure: object) -> None:
        """TorchRL's constructors assign their closures here. Only a user's own are kept."""
        if keeps_closure(loss, closure):
            vars(loss)[self.name] = closure

    def __call__(self, loss: Any, data: TensorDictBase, params: TensorDictBase) -> TensorDictBase:
        module = getattr(loss, self.network)
        if not params.ndim:  # IQL does not stack the weights of a single critic
            params = params.unsqueeze(0)
        loop = getattr(loss, "deactivate_vmap", False)
        # Only vmap can give every member the same random numbers.
        if loss.uses_vmap or loss.vmap_randomness == "same":
            options = {"randomness": loss.vmap_randomness, "pseudo_vmap": loop}
            return torchrl_vmap(module, (self.in_dim, 0), func=self.method, **options)(data, params)
        shared = self.in_dim is None
        call = partial(call_ensemble, module, self.method, params, shared=shared, loop=loop)
        return loss.call_on_sequences(call, module, data)
