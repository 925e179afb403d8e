"""The probabilities of a discrete policy, without building a distribution object."""

from typing import Any

from torch import Tensor
from torch.distributions import Categorical
from torchrl.modules import OneHotCategorical

from rlnb._internals.losses import validates_arguments


def probabilities(head: Any, inputs: dict[Any, Any]) -> tuple[Tensor, Tensor]:
    """π and log π for each action, as the distribution that ``head`` makes would give them."""
    if not _is_plain_categorical(head, inputs):
        distribution = head.get_dist(inputs)
        return distribution.probs, distribution.logits
    (logits,) = inputs.values()
    # Over a few actions this takes a fraction of the time of softmax, which goes row by row.
    log_probs = logits - logits.logsumexp(-1, keepdim=True)
    return log_probs.exp(), log_probs


def _is_plain_categorical(head: Any, inputs: dict[Any, Any]) -> bool:
    if head.distribution_class not in (Categorical, OneHotCategorical) or validates_arguments():
        return False
    if tuple(head.dist_keys) != ("logits",) or len(head.distribution_kwargs):
        return False
    (logits,) = inputs.values()
    return type(logits) is Tensor and logits.ndim > 0 and logits.shape[-1] > 1
