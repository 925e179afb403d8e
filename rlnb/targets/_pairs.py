"""Finding which target tensor follows which source tensor, in a loss or in two modules."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlnb._internals.modules import children_of
from rlnb._internals.targets import fill_lazy_targets, registries_of


class Pair(NamedTuple):
    name: str
    source: Tensor
    target: Tensor
    is_weight: bool  # weights are averaged; buffers and integers are copied


class Pairing(NamedTuple):
    """The pairs, and the live dicts in which a replaced tensor or layer would show."""

    pairs: list[Pair]
    registries: list[dict[str, Any]]


def pair_loss(loss: nn.Module) -> Pairing:
    """Pair each ``target_<network>_params`` of a TorchRL loss with its ``<network>_params``."""
    pairing = Pairing([], [])
    for path, holder in target_holders(loss):
        children = children_of(holder)
        pairing.registries.append(children)
        for name in _target_names(holder):
            pairing.pairs.extend(_pair_network(holder, name, path))
            pairing.registries.extend(
                _registries(children[name.removeprefix("target_")], children[name])
            )
    return pairing


def target_holders(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """``module`` and, if it has no targets of its own, its parts, as in DreamerV3 and TD-MPC2."""
    yield path, module
    if not _target_names(module):
        for name, child in module.named_children():
            if any(map(_target_names, child.modules())):
                yield from target_holders(child, f"{path}{name}.")


def _target_names(module: nn.Module) -> list[str]:
    return [
        name
        for name, child in children_of(module).items()
        if child is not None and name.startswith("target_") and name.endswith("_params")
    ]


def _pair_network(holder: nn.Module, name: str, path: str) -> Iterator[Pair]:
    children, source_name = children_of(holder), name.removeprefix("target_")
    if children.get(source_name) is None:
        raise RuntimeError(f"The loss has {path}{name} but no {source_name} for it to follow.")
    fill_lazy_targets(holder, name)
    # A trunk that is borrowed from the actor is stored as a buffer, to keep the critic's
    # gradient out of it. Only the network itself still knows that it is a weight.
    network = getattr(holder, source_name.removesuffix("_params"), None)
    weights = _parameter_names(network) if isinstance(network, nn.Module) else ()
    for pair in _match(children[source_name], children[name], weights, f"{path}{name}."):
        if pair.target.requires_grad:
            raise RuntimeError(
                f"The target {pair.name!r} requires a gradient, so the loss would train it. "
                f"Call loss.{path}{name}.requires_grad_(False)."
            )
        yield pair


def pair_modules(source: nn.Module, target: nn.Module) -> Pairing:
    """Pair the parameters and buffers of two modules by name."""
    for name, tensor in (*_tensors(source).items(), *_tensors(target).items()):
        if is_lazy(tensor):
            raise ValueError(
                f"{name!r} belongs to a lazy layer that has not run yet. "
                "Call the source once, and then copy it to make the target."
            )
    return Pairing(list(_match(source, target)), list(_registries(source, target)))


def distinct(pairs: Iterable[Pair]) -> list[Pair]:
    """The pairs that need work: no target that is its own source, and a tied target only once."""
    by_target: dict[Hashable, Pair] = {}
    for pair in pairs:
        source, target = _identity(pair.source), _identity(pair.target)
        if source == target:
            continue
        first = by_target.setdefault(target, pair)
        if _identity(first.source) != source:
            raise ValueError(
                f"{first.name!r} and {pair.name!r} are one tensor in the target but two in the "
                "source. Tie the same weights in both."
            )
    return list(by_target.values())


def has_address(tensor: Tensor) -> bool:
    """Whether ``data_ptr`` locates the values. Lazy, sparse and sharded tensors have none."""
    return type(tensor) in (Tensor, nn.Parameter, nn.Buffer) and tensor.layout is torch.strided


def is_lazy(tensor: Tensor) -> bool:
    """As torch's function of this name, which torch.compile cannot trace."""
    return isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer))


def _identity(tensor: Tensor) -> Hashable:
    if has_address(tensor) and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return id(tensor)


def _match(
    source: nn.Module, target: nn.Module, weights: Collection[str] = (), prefix: str = ""
) -> Iterator[Pair]:
    sources, targets = _tensors(source), _tensors(target)
    cure = "Make the target with copy.deepcopy(source)."
    for name in sources | targets:
        if name not in sources or name not in targets:
            has, lacks = ("source", "target") if name in sources else ("target", "source")
            raise ValueError(f"The {has} has {prefix + name!r} but the {lacks} does not. {cure}")
        leader, follower = sources[name], targets[name]
        if not is_lazy(leader) and leader.shape != follower.shape:
            raise ValueError(
                f"{prefix + name!r} has shape {list(leader.shape)} in the source and "
                f"{list(follower.shape)} in the target. {cure}"
            )
        is_parameter = isinstance(leader, nn.Parameter) or name in weights
        is_continuous = follower.dtype.is_floating_point or follower.dtype.is_complex
        yield Pair(prefix + name, leader, follower, is_parameter and is_continuous)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def _parameter_names(module: nn.Module) -> set[str]:
    return {name for name, _ in module.named_parameters(remove_duplicate=False)}


def _registries(*networks: nn.Module) -> Iterator[dict[str, Any]]:
    for network in networks:
        # Removing duplicates would hash the modules, which torch 2.11 cannot compile.
        for _, module in network.named_modules(remove_duplicate=False):
            yield from registries_of(module)
