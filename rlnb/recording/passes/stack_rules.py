"""The kernels for which vmap has no stacked form, or a slow one."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlnb._internals.recording import assert_async, overload_for
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.slots import View, map_leaves

aten = torch.ops.aten


def _arguments(kernel: Kernel, blocks: dict[View, Tensor], size: int) -> Any:
    """The kernel's arguments and keyword arguments, with a row for each member in every tensor."""
    return map_leaves(
        View, lambda view: blocks[view].expand(size, *view.shape), (kernel.args, kernel.kwargs)
    )


def addmm(kernel: Kernel, blocks: dict[View, Tensor], size: int) -> Tensor:
    """vmap would make three kernels of it."""
    (bias, x, weight), options = _arguments(kernel, blocks, size)
    return torch.baddbmm(
        bias.view(size, *[1] * (3 - bias.ndim), *bias.shape[1:]), x, weight, **options
    )


def element_by_element(kernel: Kernel, blocks: dict[View, Tensor], size: int) -> Any:
    """For kernels in place that vmap lacks. On operands of one shape, rows make no difference."""
    if len({view.shape for view in kernel.operands}) > 1:
        raise ValueError("Its operands are broadcast.")
    args, options = _arguments(kernel, blocks, size)
    return kernel.op(*args, **options)


def fused_optimizer(kernel: Kernel, blocks: dict[View, Tensor], size: int) -> None:
    """It works element by element, but for its count of steps. All members must have the same."""
    args, options = _arguments(kernel, blocks, size)
    *tensors, steps = args
    is_plain = not any(isinstance(each, Tensor) for each in options.values())
    if not (is_plain and all(tensor.is_contiguous() for group in tensors for tensor in group)):
        raise ValueError("It takes one learning rate, and tensors without gaps.")
    kernel.op(*tensors, [count[0] for count in steps], **options)


def multinomial(kernel: Kernel, blocks: dict[View, Tensor], size: int) -> Tensor:
    """One draw is the greatest p / q, for exponential q. So only q is drawn for each member."""
    (odds, count, *_), options = _arguments(kernel, blocks, size)
    if count != 1 or options or not (odds.is_cpu and odds.is_contiguous()):
        raise ValueError("Torch draws in another way.")
    assert_async(((odds >= 0) & (odds < torch.inf)).all() & (odds.sum(-1) > 0).all())
    noise = torch.empty_like(odds)
    for own in noise:
        own.exponential_()
    return (odds / noise).argmax(-1, keepdim=True)


_LACKING = aten.lerp_.Scalar, aten.lerp_.Tensor, aten.addcmul_.default, aten.clamp_.Tensor
STEP_COUNTING = {getattr(aten, name).default for name in ("_fused_adam_", "_fused_adamw_")}
RULES: dict[Any, Any] = {
    aten.addmm.default: addmm,
    **dict.fromkeys(_LACKING, element_by_element),
    aten.multinomial.default: multinomial,
    **dict.fromkeys(STEP_COUNTING, fused_optimizer),
}


def one_tensor_at_a_time(kernel: Kernel) -> list[Kernel]:
    """A foreach kernel as ordinary ones, which vmap knows. Any other kernel stays as it is."""
    name = kernel.name.removeprefix("_foreach_")
    if name == kernel.name:
        return [kernel]
    name, options = {"norm": "linalg_vector_norm"}.get(name, name), dict(kernel.kwargs)
    args, kernels = list(kernel.args), []
    if name.startswith("addc") and len(args) == 4:
        options["value"] = args.pop()
    for n in range(len(args[0])):
        pick = lambda value, n=n: value[n] if type(value) is list else value  # noqa: E731
        own, named = tuple(map(pick, args)), {key: pick(value) for key, value in options.items()}
        examples = map_leaves(View, lambda view: torch.empty(0), (own, named))
        if (op := overload_for(name, *examples)) is None:
            return [kernel]
        result = own[0] if name.endswith("_") else kernel.result[n]
        kernels.append(replace(kernel, op=op, args=own, kwargs=named, result=result))
    return kernels
