"""What each recurrent module of a network reads, and which modules feed it."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensordict import NestedKey
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, LSTMModule

from rlnb._internals.modules import has_global_hooks, has_hooks
from rlnb.losses.recurrent._kernels import RecurrentModule

Path = tuple[str, ...]


def path_of(key: NestedKey) -> Path:
    return (key,) if isinstance(key, str) else tuple(part for k in key for part in path_of(k))


def overlap(one: Path, other: Path) -> bool:
    """Whether two keys are the same, or one lies under the other."""
    return one[: len(other)] == other[: len(one)]


def state_keys(module: RecurrentModule) -> list[NestedKey]:
    return module.in_keys[1:-1]


@dataclass
class Reader:
    """One recurrent module in one network."""

    module: RecurrentModule
    network: nn.Module
    chain: list[nn.Module]  # the modules that feed it, then itself or the module that holds it
    inputs: list[Path]  # what that chain reads from the batch, but for states and "is_init"
    exposed: bool  # whether a module may read the state that it writes

    def needs_last_state(self) -> bool:
        return self.exposed or has_global_hooks() or any(map(has_hooks, self.network.modules()))


def find_readers(network: nn.Module) -> Iterator[Reader]:
    steps = list(_flatten(network))
    held = [[m for m in step.modules() if isinstance(m, LSTMModule | GRUModule)] for step in steps]
    markers = {path_of(key) for modules in held for m in modules for key in m.in_keys[1:]}
    for position, modules in enumerate(held):
        for module in modules:
            chain, inputs = _feeding(steps[: position + 1])
            written = [path_of(key) for key in module.out_keys[1:]]
            exposed = steps[position] is not module or any(
                _may_read(step, written) for step in steps[position + 1 :]
            )
            yield Reader(module, network, chain, sorted(inputs - markers), exposed)


def _flatten(network: nn.Module) -> Iterator[nn.Module]:
    """The modules in the order in which they run. A user's own `forward` stays in one piece."""
    library = type(network).forward.__module__.partition(".")[0]
    if isinstance(network, TensorDictSequential) and library in ("tensordict", "torchrl"):
        children = network.module
        for child in children.values() if isinstance(children, nn.ModuleDict) else children:
            yield from _flatten(child)
    else:
        yield network


def _keys(step: nn.Module, which: str) -> set[Path]:
    return {path_of(key) for key in getattr(step, which, None) or ()} - {("_",)}


def _may_read(step: nn.Module, keys: list[Path]) -> bool:
    reads = _keys(step, "in_keys")
    return not reads or any(overlap(read, key) for read in reads for key in keys)


def _feeding(steps: list[nn.Module]) -> tuple[list[nn.Module], set[Path]]:
    """The steps that the last one depends on, itself included, and the keys that they need."""
    chain, needed = [steps[-1]], _keys(steps[-1], "in_keys")
    for step in reversed(steps[:-1]):
        writes = _keys(step, "out_keys")
        supplied = {key for key in needed if any(overlap(key, written) for written in writes)}
        if supplied or not writes:  # a step that declares nothing may write anything
            chain.insert(0, step)
            # A group that is only partly written is still needed.
            whole = {key for key in supplied if any(key[: len(w)] == w for w in writes)}
            needed = (needed - whole) | _keys(step, "in_keys")
    return chain, needed
