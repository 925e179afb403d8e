"""Watching each tensor operation as PyTorch dispatches it."""

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["DispatchMode", "TorchDispatchMode", "tree_leaves"]


class DispatchMode(TorchDispatchMode):
    """Without the wrapper that hides each call from torch.compile, and costs more than the call."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
