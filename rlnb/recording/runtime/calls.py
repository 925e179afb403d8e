"""Turning a recorded kernel into the quickest call that writes the same bits to the same place."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from rlnb._internals.dispatch import DispatchMode
from rlnb._internals.recording import (
    BINDINGS,
    kernel_name,
    parameters_of,
    set_grad_enabled,
    unwrapped,
)
from rlnb.recording.guards.kinds import same
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.slots import Ref, View, leaves, map_leaves, without_repeats

aten = torch.ops.aten
Call = Callable[[], Any]

# Besides the pointwise kernels, these fill an `out` as it is. Others may resize it on the way.
_FILL_OUT = {
    *("mm", "addmm", "bmm", "baddbmm", "cat", "stack", "gather", "index_select", "cumsum"),
    *("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("linalg_vector_norm", "_softmax", "_log_softmax", "softplus", "softplus_backward"),
    *("_softmax_backward_data", "_log_softmax_backward_data", "threshold_backward"),
    *("scatter", "scatter_add", "mse_loss_backward", "smooth_l1_loss_backward"),
}
# These allocate a tensor and fill it by another kernel, which is all that a replay has to call.
_FILLED_BY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), Tensor.zero_),
    **dict.fromkeys(("rand", "rand_like"), Tensor.uniform_),
    **dict.fromkeys(("randn", "randn_like"), Tensor.normal_),
    "randint": Tensor.random_,
}
_ARITHMETIC = {"add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "rsub"}


class Diverged(Exception):
    """A kernel gave Python another value, or another shape, than it did in the recording."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel


def bind(kernel: Kernel, resolve: Callable[[Any], Any]) -> Call:
    """`resolve` gives the tensor for a view, and the object for a Ref."""
    if kernel.stream and not kernel.named.get("generator"):
        return _bind_to_stream(kernel, resolve)
    parts = kernel.args, kernel.kwargs, kernel.result
    args, kwargs, result = map_leaves((View, Ref), resolve, parts)
    op, args = _with_tensor_for_number(kernel.op, args, kwargs)
    name = kernel.name
    if name == "_local_scalar_dense":
        return partial(_check, kernel, args[0].item)
    if kernel.reads_a_value and not kernel.made:
        return partial(_check, kernel, quickest(op, args, kwargs))
    if not kernel.made:
        return quickest(op, args, kwargs)
    if name in ("clone", "_to_copy"):
        return partial(result.copy_, args[0])
    if name in _FILLED_BY:
        bounds = (0, *args[:-1])[-2:] if name == "randint" else ()  # the lower one is optional
        source = {"generator": kwargs["generator"]} if "generator" in kwargs else {}
        return partial(_FILLED_BY[name], result, *bounds, **source)
    if name == "relu":  # these two have no quick `out=` of their own
        op, args = aten.clamp_min.default, (args[0], 0)
    elif op is aten.rsub.Tensor:
        op, args = aten.sub.Tensor, (args[1], args[0])
    writer = out_form(op)
    if writer is not None and not kernel.is_check and not kernel.edited:
        return quickest(writer, args, kwargs, result)
    places = [
        (n, without_repeats(resolve(view)), view.shape)
        for n, view in enumerate(leaves(kernel.result))
        if view in kernel.made
    ]
    return partial(_compute_and_copy, kernel, quickest(op, args, kwargs), places)


def _bind_to_stream(kernel: Kernel, resolve: Callable[[Any], Any]) -> Call:
    """Give the kernel the stream's generator if it takes one. If not, swap the stream in for it."""
    stream, device = resolve(kernel.stream), resolve((kernel.made or kernel.operands)[0]).device
    takes_one = kernel.name in _FILLED_BY or "generator" in (
        p.name for p in parameters_of(kernel.op)
    )
    if takes_one and device.type == "cpu" and "generator" not in kernel.named:
        kwargs = {**kernel.kwargs, "generator": stream.generator}
        return bind(replace(kernel, kwargs=kwargs, stream=None), resolve)
    return partial(stream.call, bind(replace(kernel, stream=None), resolve))


def _check(kernel: Kernel, read: Call) -> None:
    if not same(kernel.result, read()):
        raise Diverged(kernel)


def _compute_and_copy(kernel: Kernel, compute: Call, places: list[Any]) -> None:
    set_grad_enabled(kernel.grad_enabled)  # an RNN keeps a workspace only if a backward may follow
    results = compute()
    results = (results,) if type(results) is Tensor else leaves(tuple(results))
    for number, place, shape in places:
        result = results[number]
        if result.shape != shape:
            raise Diverged(kernel)
        place.copy_(result if place.shape == shape else without_repeats(result))
    if kernel.reads_a_value:
        pairs = zip(leaves(kernel.result), results, strict=True)
        if not all(type(old) is View or same(old, new) for old, new in pairs):
            raise Diverged(kernel)


def _with_tensor_for_number(op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """For `x * 2`, torch makes a tensor of the 2 and casts it. Here that is done once."""
    name = kernel_name(op).removeprefix("_foreach_").rstrip("_")
    if name not in _ARITHMETIC or len(args) != 2 or kwargs or type(args[1]) not in (int, float):
        return op, args
    tensors = leaves(args[0])
    kinds = {(tensor.dtype, tensor.is_cpu) for tensor in tensors if isinstance(tensor, Tensor)}
    if kinds not in ({(torch.float32, True)}, {(torch.float64, True)}):
        return op, args
    exact = torch.int64 if type(args[1]) is int else torch.float64
    number = torch.tensor(args[1], dtype=exact, device="cpu").to(tensors[0].dtype)
    if isinstance(args[0], Tensor):
        return op.overloadpacket.Tensor, (args[0], number)
    return op.overloadpacket.List, (args[0], [number] * len(tensors))


@cache
def out_form(op: Any) -> Any:
    """The overload of `op` that writes to given tensors, if that is known to be safe."""
    if torch.Tag.pointwise not in op.tags and kernel_name(op) not in _FILL_OUT:
        return None

    def inputs(overload: Any) -> list[Any]:
        return [(p.name, str(p.type)) for p in parameters_of(overload) if not p.is_out]

    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in overloads if each is not op and inputs(each) == inputs(op)), None)


def quickest(op: Any, args: Any, kwargs: Any, out: Any = None) -> Call:
    """`torch.addmm` is much quicker to call than `torch.ops.aten.addmm`, if it leads to `op`."""
    for home in BINDINGS if op.namespace == "aten" else ():
        function = getattr(home, kernel_name(op), None)
        if callable(function):
            call = partial(function, *args, **kwargs, **({} if out is None else {"out": out}))
            if _leads_to(call, op, args):
                return call
    return through_ops(op, args, kwargs, out)


def through_ops(op: Any, args: Any, kwargs: Any, out: Any = None) -> Call:
    """The way in that every kernel has. Each gives its own names to its `out` tensors."""
    names = [parameter.name for parameter in parameters_of(op) if parameter.is_out]
    outs = {} if out is None else dict(zip(names, out if len(names) > 1 else [out], strict=True))
    return partial(unwrapped(op), *args, **kwargs, **outs)


class _Stop(Exception):
    pass


class _StopAtFirstKernel(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Stop(op, args)


def _leads_to(call: Call, op: Any, args: Any) -> bool:
    """Find out without running the kernel, which might move a weight or draw a random number."""
    try:
        with _StopAtFirstKernel():
            call()
    except _Stop as stop:
        return stop.args[0] is op and same(tuple(leaves(stop.args[1])), tuple(leaves(args)))
    except (TypeError, RuntimeError):  # the binding takes other arguments
        pass
    return False
