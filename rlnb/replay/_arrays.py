"""Row numbers and priorities are NumPy arrays: on a few hundred values, its calls cost far less."""

from typing import Any

import numpy as np
import torch


def from_numpy(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.device == device else tensor.to(device)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor if tensor.is_cpu else tensor.cpu()).numpy()


def as_array(values: Any) -> np.ndarray:
    """Priorities as float64 numbers on the host. A sum of millions needs that precision."""
    if isinstance(values, torch.Tensor):
        if values.dtype is torch.bfloat16:  # NumPy has no such type
            values = values.float()
        values = to_numpy(values.detach())
    return np.asarray(values, dtype=np.float64)
