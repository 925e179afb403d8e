"""The private names that recording and replaying kernels needs."""

import sys
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict, TensorDictParams, is_tensor_collection
from torch import Tensor
from torch.optim import optimizer as optimizers

__all__ = [
    "BINDINGS",
    "COMPILED_CALL",
    "EDIT_COUNTER",
    "HOOK_ATTRIBUTES",
    "KERNEL_MODULES",
    "PASSES_THROUGH",
    "TENSOR_CLASSES",
    "InferenceMode",
    "assert_async",
    "bookkeeping_of",
    "bump_versions",
    "count_edits_of",
    "dict_version",
    "find_cpp_compiler",
    "generator_id",
    "gradient_settings",
    "has_spent_graph",
    "has_step_hooks",
    "id_of_storage",
    "inductor_compile",
    "is_ordinary",
    "is_weights_tree",
    "kernel_name",
    "overload_for",
    "parameters_of",
    "set_grad_enabled",
    "storage_id",
    "torch_modes",
    "torch_settings",
    "tree_of",
    "under_transform",
    "unwrapped",
    "without_autocast",
    "without_dispatch_modes",
    "without_function_modes",
]

_C = torch._C

# Where the quick Python bindings of the kernels are. `torch.ops` is several times slower.
BINDINGS = (_C._VariableFunctions, _C._nn, _C.TensorBase)

# The same as torch.inference_mode and its relatives, without their Python wrappers.
InferenceMode = _C._InferenceMode
set_grad_enabled = _C._set_grad_enabled
without_autocast = _C._DisableAutocast
assert_async = torch._assert_async
bump_versions = _C._increment_version
without_function_modes = _C.DisableTorchFunction
without_dispatch_modes = _C._DisableTorchDispatch
storage_id = _C._storage_id  # type: ignore[attr-defined]

# A number that changes whenever a dict does. The guards of torch.compile rest on it too.
dict_version = _C._dynamo.guards.dict_version

# The C functions that call a kernel, and the modules of those that do nothing else.
TENSOR_CLASSES = (_C.TensorBase, type(_C._VariableFunctions))
KERNEL_MODULES = {f"torch._C.{name}" for name in ("_nn", "_linalg", "_special", "_fft")}

EDIT_COUNTER = Tensor._version

HOOK_ATTRIBUTES = ("_backward_hooks", "_post_accumulate_grad_hooks")
gradient_settings = attrgetter("requires_grad", *HOOK_ATTRIBUTES)

# Attributes on which no computation depends: tensordict's notes of its own last call, what a module
# uses only to save and load itself, the options of hooks, which come and go with the hooks, and an
# RNN's list of its weights, which it makes again when they change; and Python's own caches.
_BOOKKEEPING = {
    *("_last_op", "_last_op_queue", "_cache", "__lock_parents_weakrefs"),
    *("__slotnames__", "__annotations__", "__warningregistry__"),
    *("_flat_weights", "_flat_weight_refs"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_non_persistent_buffers_set"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_is_full_backward_hook"),
    *(
        "_forward_hooks_with_kwargs",
        "_forward_pre_hooks_with_kwargs",
        "_forward_hooks_always_called",
    ),
}


def bookkeeping_of(owner: Any) -> set[str]:
    """`_cache` is a common name, and counts only in tensordict's own containers."""
    is_theirs = is_tensor_collection(type(owner))
    return _BOOKKEEPING if is_theirs else _BOOKKEEPING_OF_OTHERS


_BOOKKEEPING_OF_OTHERS = _BOOKKEEPING - {"_cache", "_last_op"}

# Modules whose functions only hand their arguments on.
PASSES_THROUGH = (
    "torch._compile",
    "torch._dynamo",
    "torch._library.simple_registry",
    "torch._ops",
    "torch.autograd.profiler",
    "torch.overrides",
    "torch.utils._python_dispatch",
)

# The function through which every call of something from torch.compile goes.
COMPILED_CALL = ("torch._dynamo.eval_frame", "compile_wrapper")


def count_edits_of(attributes: dict[Any, Any]) -> None:
    """Make `dict_version` notice `owner.name = value`.

    Since Python 3.13 the values lie in the owner, and are set there without a word to its
    `__dict__`. A key that is not a string makes the dict take them over for good.
    """
    if sys.version_info >= (3, 13):
        attributes[None] = None
        del attributes[None]


def kernel_name(op: Any) -> str:
    """The `add_` of `aten.add_.Tensor`."""
    return op._opname


def parameters_of(op: Any) -> list[Any]:
    """Each has a `name`, and an `alias_info` that says whether the kernel writes to it."""
    return op._schema.arguments


def overload_for(name: str, args: Any, kwargs: Any) -> Any:
    """The overload of the kernel `name` that takes these arguments, if there is one."""
    try:
        overload = _C._jit_resolve_packet(f"aten::{name}", *args, **kwargs)
    except RuntimeError:
        return None
    return getattr(getattr(torch.ops.aten, name), overload)


def unwrapped(op: Any) -> Any:
    """The kernel without the Python method around it."""
    return op._op


def has_spent_graph(tensor: Tensor) -> bool:
    """Whether a backward pass has freed part of its graph, so that another would raise."""
    waiting, seen = [tensor.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        try:
            for name in dir(node):
                if name.startswith("_saved_"):
                    getattr(node, name)
        except RuntimeError:
            return True
        waiting += [following for following, _ in node.next_functions]
    return False


def is_weights_tree(value: Any) -> bool:
    return type(value) in (TensorDict, TensorDictParams)


def tree_of(value: Any) -> Any:
    """Nested tuples of the types, batch sizes, keys and leaves of such a tree."""
    if type(value) is TensorDictParams:
        return TensorDictParams, tree_of(value._param_td)
    if type(value) is not TensorDict:
        return value
    entries = value._tensordict
    return value._batch_size, tuple(entries), tuple(map(tree_of, entries.values()))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or optimizers._global_optimizer_pre_hooks
        or optimizers._global_optimizer_post_hooks
    )


def find_cpp_compiler() -> str:
    """Raises a RuntimeError if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler  # it takes seconds to import

    return get_cpp_compiler()


def inductor_compile(graph: Any, examples: list[Any], options: dict[str, Any]) -> Any:
    import torch._inductor

    return torch._inductor.compile(graph, examples, options)


def id_of_storage(storage: torch.UntypedStorage) -> int:
    """The `storage_id` of its tensors."""
    return storage._cdata


def generator_id(generator: torch.Generator) -> int:
    """The same for every Python object that stands for one generator."""
    return generator._cdata  # type: ignore[attr-defined]


def torch_settings() -> tuple[Any, ...]:
    """The global switches that decide which kernels a piece of Python calls."""
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C.get_default_dtype(),
        (_C._is_any_autocast_enabled() or _C.is_autocast_enabled("mps")) and _autocast_dtypes(),
        _C._len_torch_function_stack() and torch.get_default_device(),
        _C._get_mkldnn_enabled(),
        _C._get_cudnn_enabled(),
        _C._get_deterministic_algorithms(),
        _C.is_anomaly_enabled(),
    )


def torch_modes() -> tuple[Any, ...]:
    """Whether inference mode is on, and autocast for each kind of device."""
    return _C.is_inference_mode_enabled(), *_autocast_dtypes()


def _autocast_dtypes() -> tuple[Any, ...]:
    kinds = ("cpu", "cuda", "mps", "xpu")
    return tuple(torch.is_autocast_enabled(k) and torch.get_autocast_dtype(k) for k in kinds)


def under_transform() -> bool:
    """Whether this call is inside vmap, or another of torch.func's transforms."""
    return _C._are_functorch_transforms_active()


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor's values are just what its shape and strides pick from its memory."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and _C._has_storage(tensor)
    )
