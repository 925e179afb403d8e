"""What replayed code may touch. Whatever is not listed here means that the function runs eagerly.

Python code is traced, so its reads and writes are seen. Code in C is not. It is allowed only if it
is known to do nothing but compute from its arguments, or to change objects that are guarded.
"""

import builtins
import operator
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch

from rlnb._internals.recording import KERNEL_MODULES, TENSOR_CLASSES
from rlnb.recording.obstacles import Obstacle
from rlnb.recording.signature import cached_by_type

C_FUNCTIONS = (
    *(BuiltinFunctionType, MethodDescriptorType, ClassMethodDescriptorType),
    *(WrapperDescriptorType, MethodWrapperType),
)

# The modules whose functions the user's code may call, with or without a leading underscore.
_PURE = {
    *("builtins", "math", "cmath", "itertools", "collections", "functools", "operator", "abc"),
    *("bisect", "heapq", "re", "sre", "string", "struct", "textwrap", "json", "statistics"),
    *("collections_abc", "contextlib", "contextvars", "copy", "dataclasses", "enum", "numbers"),
    *("fractions", "types", "typing", "weakref", "weakrefset", "importlib", "logging", "numpy"),
    "tensordict",
}
# The libraries also take locks, look at their callers and warn. A replay can do without that.
_PURE_IN_LIBRARIES = _PURE | {"imp", "sys", "thread", "warnings", "torch"}
_EFFECTS = {"print", "input", "open", "breakpoint", "tofile", "fromfile", "dump"}
_EFFECTS |= {"start_new_thread", "start_joinable_thread", "apply_", "map_", "map2_"}
# These read what no guard covers: code in strings, all variables at once, addresses.
_UNGUARDED = {"eval", "exec", "globals", "locals", "__import__", "id", "hash", "__subclasses__"}
_UNGUARDED |= {"data_ptr", "untyped_storage", "storage_offset", "is_set_to", "getweakrefcount"}
_QUEUES = ("Stream", "Event", "StreamBase", "EventBase")  # of a device
# The switches of torch that are in the signature, or act before a kernel is chosen.
_SWITCHES = ("grad_enabled", "autocast", "inference_mode", "default_dtype", "anomaly", "sdp_")
_SWITCHES_IN_LIBRARIES = (*_SWITCHES, "_mode", "_stack", "view_replay", "multithreading", "_tls_")

# Classes in C whose objects may outlive the call. `reach` knows all that each of these holds.
_KINDS = {
    "builtins": "object dict list tuple set frozenset bytearray slice int float str bytes type "
    "module function method property staticmethod classmethod mappingproxy NotImplementedType "
    "dict_keys dict_values dict_items odict_keys odict_values odict_items member_descriptor",
    "collections": "OrderedDict defaultdict deque _tuplegetter",
    "functools": "partial _lru_cache_wrapper _lru_list_elem",
    "operator": "itemgetter attrgetter methodcaller",
    "types": "SimpleNamespace GenericAlias UnionType",
    "typing": "Generic Union TypeVar",
    "re": "Pattern",
    "weakref": "ReferenceType",
    "thread": "_local",
    "contextvars": "ContextVar",
    "numpy": "ndarray dtype ufunc _ArrayFunctionDispatcher",
    "torch": "TensorBase StorageBase Generator finfo iinfo _VariableFunctionsClass",
}

# With one of these, code can read an attribute whose name does not stand in it.
_BY_ANY_NAME = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "format", "format_map"}
_BY_ANY_NAME |= {"__getattribute__", "__setattr__", "__delattr__", "__dir__", "__getstate__"}
_BY_ANY_NAME |= {"__reduce__", "__reduce_ex__", "__get__", "__set__", "attrgetter", "methodcaller"}


def _package(module: Any) -> str:
    return str(module).partition(".")[0].lstrip("_")


@cached_by_type
def bases_in_c(kind: type) -> list[type]:
    def has_c_methods(base: type) -> bool:
        own = (v for v in vars(base).values() if isinstance(v, C_FUNCTIONS))
        return any(getattr(v, "__objclass__", getattr(v, "__self__", None)) is base for v in own)

    return list(filter(has_c_methods, kind.__mro__))


@cached_by_type
def is_understood(kind: type) -> bool:
    """Whether guards can tell that an object of this kind has changed."""
    return issubclass(kind, C_FUNCTIONS) or all(
        base.__name__ in _KINDS.get(_package(base.__module__), "").split()
        or base.__module__ in ("numpy.dtypes", "torch.return_types")
        for base in bases_in_c(kind)
    )


def reads_any_attribute(value: Any) -> bool:
    if isinstance(value, (operator.attrgetter, operator.methodcaller)):
        return True
    is_in_c = isinstance(value, (*C_FUNCTIONS, type)) and value is not builtins.format
    return is_in_c and value.__name__ in _BY_ANY_NAME


def check_class(kind: type) -> None:
    """A class of objects that the user's code can make."""
    for base in bases_in_c(kind):
        is_torchs = _package(base.__module__) == "torch" and not base.__name__.endswith(_QUEUES)
        if not (is_torchs or _package(base.__module__) in _PURE) or base is memoryview:
            raise left_out(f"{base.__module__}.{base.__name__}")


def check_standard_module(module: str, function: str) -> None:
    """A function of the standard library that is written in Python, and that the user calls."""
    if _package(module) not in _PURE and _package(module) != "frozen_importlib":
        raise left_out(f"{module}.{function}")


def check_c_function(function: Any, by_library: bool) -> None:
    """Refuse a call whose effect, or whose result, a replay would lose: a clock, a file, a seed."""
    name, home = function.__name__, _home_of(function)
    module = home.__module__ if isinstance(home, type) else home
    if name in _EFFECTS or (name in _UNGUARDED and not by_library):
        is_allowed = False
    elif _package(module) != "torch":
        is_allowed = _package(module) in (_PURE_IN_LIBRARIES if by_library else _PURE)
        is_allowed |= by_library and name == "fspath"
        is_allowed &= not module.startswith("numpy.random")
    elif home is torch.Generator or getattr(home, "__name__", "").endswith(_QUEUES):
        is_allowed = by_library and name == "is_capturing"  # optimizers ask, if there is a GPU
    elif home in TENSOR_CLASSES or module in KERNEL_MODULES or hasattr(torch.ops.aten, name):
        is_allowed = name not in ("get_num_threads", "initial_seed")
    elif by_library:
        is_switch = name.lstrip("_").startswith(("set_", "cuda_set"))
        is_allowed = not is_switch or any(each in name for each in _SWITCHES_IN_LIBRARIES)
    else:
        is_allowed = any(each in name for each in (*_SWITCHES, "apply", "save_for", "mark_"))
    if not is_allowed:
        raise left_out(function.__qualname__ if isinstance(home, type) else name)


def _home_of(function: Any) -> Any:
    """The class that defines it, or its module's name. `append` is a list's on a subclass too."""
    owner = getattr(function, "__self__", None)
    if hasattr(function, "__objclass__"):
        return function.__objclass__
    if owner is None or isinstance(owner, ModuleType) or function.__module__:
        is_kernel = getattr(TENSOR_CLASSES[1], function.__name__, None) is function
        module = function.__module__ or getattr(owner, "__name__", "builtins")
        return TENSOR_CLASSES[1] if is_kernel else module
    bases = (*getattr(owner, "__mro__", ()), *type(owner).__mro__)
    return next((base for base in reversed(bases) if function.__name__ in vars(base)), type(owner))


def left_out(name: str) -> Obstacle:
    cause = f"It calls `{name}`, which a replay would leave out."
    return Obstacle(cause, "Move that call out of the function.")
