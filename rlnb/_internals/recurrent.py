"""Private names that running TorchRL's recurrent modules needs."""

from torch import nn
from torch.nn.modules import module as _module


def flat_weight_names(rnn: nn.RNNBase) -> list[str]:
    """The names of the weights, in the order that `torch.lstm` and `torch.gru` take them."""
    return rnn._flat_weights_names


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` runs any hook, its own or a global one."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )
