"""Private names that running TorchRL's recurrent modules needs."""

from torch import nn


def flat_weight_names(rnn: nn.RNNBase) -> list[str]:
    """The names of the weights, in the order that `torch.lstm` and `torch.gru` take them."""
    return rnn._flat_weights_names
