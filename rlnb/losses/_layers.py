"""The layers that a loss cannot simply call: noisy ones, and RNNs that know of no resets."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Size, Tensor, nn
from torchrl.modules import NoisyLinear

from rlnb._internals.losses import noise_by_training_mode
from rlnb._internals.modules import suspend_weight_cache

Undo = list[Callable[[], Any]]  # not an ExitStack, which torch.compile cannot resume inside


def mend_layers(networks: Iterable[Any], batch: TensorDictBase, noise: bool) -> Undo:
    """With `noise`, a noisy layer in training mode is noisy. Otherwise its scale never trains."""
    undo = suspend_weight_cache()
    for network in networks:
        for _, layer in network.named_modules(remove_duplicate=False):
            if noise and isinstance(layer, NoisyLinear) and layer.training:
                undo.append(noise_by_training_mode(layer))
            elif isinstance(layer, nn.RNNBase) and _misses_resets(network, batch):
                refuse = partial(_refuse_time_axis, batch.shape)
                undo.append(layer.register_forward_pre_hook(refuse).remove)
    return undo


def restore(undo: Undo) -> None:
    for step in undo[::-1]:
        step()


def _misses_resets(network: Any, batch: TensorDictBase) -> bool:
    is_init = None if "is_init" in network.in_keys or not batch.ndim else batch.get("is_init", None)
    return is_init is not None and bool(is_init.reshape(*batch.shape, -1)[..., 1:, :].any())


def _refuse_time_axis(batch_size: Size, rnn: nn.RNNBase, inputs: tuple[Any, ...]) -> None:
    """An RNN that runs along something else, such as a stack of frames, crosses no reset."""
    if not inputs or not isinstance(x := inputs[0], Tensor):
        return
    steps = x.shape[1 if rnn.batch_first and x.ndim == 3 else 0]
    if steps == batch_size[-1] and x.shape[:-1].numel() == batch_size.numel():
        raise RuntimeError(
            f"Episodes begin inside this batch, but a bare nn.{type(rnn).__name__} does not see "
            '"is_init", so its state would pass from one episode to the next. Use TorchRL\'s '
            'LSTMModule or GRUModule, or let your module read "is_init" and reset the state.'
        )
