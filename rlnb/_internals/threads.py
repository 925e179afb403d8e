"""The number of threads that TorchRL hands back to torch."""

import torchrl


def swap_thread_limit(limit: int) -> int:
    """Set the most threads that TorchRL may give to torch, and return the limit before.

    Closing a batched env, even a ``SerialEnv``, adds a thread for each member, up to this limit.
    The garbage collector can close one at any moment, so `torch.set_num_threads` alone does not
    hold, and with another number of threads a matrix product has another speed and rounding.
    """
    before = getattr(torchrl, "_THREAD_POOL_INIT", limit)
    torchrl._THREAD_POOL_INIT = limit
    return before
