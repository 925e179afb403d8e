"""Which accelerator is in use, found without starting one."""

import torch


def accelerator_in_use() -> bool:
    # Starting CUDA takes seconds and memory, which work on the CPU should not pay.
    device = torch.accelerator.current_accelerator()
    if device is None or device.type == "cuda":
        return torch.cuda.is_initialized()
    return torch.accelerator.is_available()


def devices_in_use() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator()
    if kind is None or not accelerator_in_use():
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]
