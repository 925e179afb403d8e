"""A second device, "sim", for machines that have no GPU. Importing this module installs it.

Its tensors are plain `torch.Tensor`s, so they take the paths that a GPU's would. Their memory is
the CPU's, and each operation runs the CPU's kernel, after the checks that a GPU makes:

- An operation refuses tensors of two devices, and a generator of the CPU.
- It has a random generator of its own, and two draws are not the halves of one longer draw.
- Inside `without_float64()` it has no doubles, like Apple's MPS.
- `events()` counts what is slow on a GPU: waits for a value, and copies between devices.

Its RNNs keep cuDNN's rules: see `cudnn.py`. It knows nothing of speed, streams or rounding.
An exception in a backward pass on it ends the process: torch's Python devices cannot unwind one.
A device cannot be removed from torch, so only `test_on_a_second_device.py`'s child imports this.
"""

import ctypes
import inspect
import traceback
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torchrl.collectors import Collector

NAME = "sim"


class Backend:
    """What torch expects to find as `torch.sim`."""

    def __init__(self):
        self.generator = torch.Generator()
        self.has_float64 = True

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def synchronize(self, device=None):
        note("synchronize")

    def is_available(self):
        return True

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def _is_in_bad_fork(self):
        return False

    manual_seed, is_initialized = manual_seed_all, is_available


class Events(Counter):
    """How often each kind of event happened. `places` has the lines that caused them."""

    def __init__(self):
        super().__init__()
        self.places = Counter()

    def __repr__(self):
        return repr(dict(self.places))


_backend, _listeners = Backend(), []


@contextmanager
def events():
    """Count "wait", "to host", "to device", "synchronize", "rnn weight copy" and "flatten"."""
    _listeners.append(Events())
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def note(kind):
    if not _listeners:
        return
    stack = traceback.walk_stack(inspect.currentframe())
    lines = (f"{frame.f_globals.get('__name__')}:{line}" for frame, line in stack)
    ours = (line for line in lines if line.startswith(("rlnb.", "torchrl.")))
    place = next(ours, "elsewhere")
    for listener in _listeners:
        listener[kind] += 1
        listener.places[kind, place] += 1


@contextmanager
def unobserved():
    listeners, _listeners[:] = _listeners[:], []
    try:
        yield
    finally:
        _listeners[:] = listeners


@contextmanager
def without_float64():
    _backend.has_float64 = False
    try:
        yield
    finally:
        _backend.has_float64 = True


# DLPack describes a tensor as a C struct, in which the device follows the data pointer.
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(tensor, device_code):
    """The same memory, said to be on another device."""
    capsule = torch._C._to_dlpack(tensor)
    address = _address_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(address)[:] = device_code, 0
    return torch._C._from_dlpack(capsule)


def _as_host(tensor):
    if tensor.is_cpu:
        return tensor
    if tensor.numel() == 0:  # It may be an `out=`, which the kernel must be free to enlarge.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    return _relabelled(tensor, _DLPACK_CPU)


def _as_device(tensor):
    if tensor.dtype == torch.float64 and not _backend.has_float64:
        raise TypeError("This device has no float64.")
    return _relabelled(tensor, _DLPACK_EXTENSION)


# These change how memory is read, and touch none of it.
_LAYOUT_ONLY = {"view", "as_strided", "_reshape_alias", "unfold", "is_set_to", "set_"}
_LAYOUT_ONLY |= {"view_as_real", "view_as_complex"}
# Python gets a value from these, or a shape that depends on values.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_WAITING |= {"_unique2", "unique_consecutive", "unique_dim", "repeat_interleave"}


def _run(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    if name in _LAYOUT_ONLY:
        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
    if name == "_copy_from":
        return _copy(*args[:2])
    if name == "resize_":
        return _resize(*args[:2])
    if name == "_index_put_impl_":  # It moves the indices to where they are needed.
        if args[0].device != args[2].device:
            _refuse_the_host(op, (args[0], args[2]))
    else:
        _refuse_the_host(op, args[0] if name == "index" else (args, kwargs))
    if name in _WAITING:
        note("wait")
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return _run_on_the_host(op, args, kwargs)
    seed = torch.randint(2**62, (), generator=_backend.generator, device="cpu")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        return _run_on_the_host(op, args, kwargs)


def _refuse_the_host(op, arguments):
    for argument in tree_leaves(arguments):
        if isinstance(argument, torch.Tensor) and argument.is_cpu and argument.ndim > 0:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
        if isinstance(argument, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'.")


def _run_on_the_host(op, args, kwargs):
    originals = {}

    def lend(tensor):
        twin = _as_host(tensor)
        originals[id(twin)] = tensor
        return twin

    def take_back(twin):
        if id(twin) not in originals:
            return _as_device(twin)
        tensor = originals[id(twin)]
        if tensor.shape != twin.shape:
            tensor.data = _as_device(twin)
        return tensor

    lent, named = tree_map_only(torch.Tensor, lend, (args, kwargs))
    if "device" in named:
        named["device"] = torch.device("cpu")
    # The dispatcher hands `x + 1` over with a Python number where the schema has a tensor.
    wants_tensor = [str(argument.type) == "Tensor" for argument in op._schema.arguments]
    given = [
        torch.tensor(value, device="cpu") if wanted and isinstance(value, int | float) else value
        for value, wanted in zip(lent, wants_tensor, strict=False)
    ]
    if op._schema.name.endswith("_loss") and "out" in named:  # They enlarge `out` while they work.
        out = named.pop("out")
        return take_back(out.copy_(op.overloadpacket(*given, **named)))
    return tree_map_only(torch.Tensor, take_back, op(*given, **named))


def _copy(source, target):
    if source.device != target.device:
        note("to host" if target.is_cpu else "to device")
    _as_host(target).copy_(_as_host(source))
    return target


def _to_copy(tensor, *, non_blocking=False, **options):
    """Torch's own would ask for pinned memory, to copy to the CPU without blocking."""
    with _disable_current_modes():  # `torch.tensor` gets here with a mode set but switched off.
        return torch.empty_like(tensor, **options).copy_(tensor)


def _resize(tensor, shape):
    if tensor.shape != tuple(shape):
        tensor.data = tensor.new_empty(shape)
    return tensor


def _new_storage(storage, stock=torch.UntypedStorage.clone):
    """`deepcopy` clones a storage, which would ask for the device's allocator."""
    if storage.device.type != NAME:
        return stock(storage)
    as_bytes = torch.empty(0, dtype=torch.uint8, device=NAME).set_(storage)
    return as_bytes.clone().untyped_storage()


def _convolution(*args):
    """Torch picks a convolution's kernel from a list of the devices that it knows."""
    _refuse_the_host("convolution", args)
    with unobserved():
        on_host = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        return torch.ops.aten.convolution(*on_host).to(NAME)


_setup_privateuseone_for_python_backend(NAME, backend_module=_backend)
_every_operation, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every_operation.fallback(_run, "PrivateUse1")
aten.impl("_to_copy", _to_copy, "PrivateUse1")
aten.impl("convolution", _convolution, "AutogradPrivateUse1")
torch.UntypedStorage.clone = _new_storage
torch.accelerator.synchronize = _backend.synchronize  # A device written in Python has no such hook.
Collector._get_sync_fn = lambda self, device: lambda: None  # It refuses a device that is new to it.
