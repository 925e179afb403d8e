"""The recurrent modules of one loss, and what each batch asks of them."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from tensordict import NestedKey, TensorDictBase
from torch import nn

from rlnb._internals.containers import find
from rlnb.losses.recurrent._checks import broken_by
from rlnb.losses.recurrent._kernels import RecurrentModule
from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._readers import (
    Path,
    Reader,
    find_readers,
    overlap,
    path_of,
    state_keys,
)
from rlnb.losses.recurrent._sequences import Sequences
from rlnb.losses.recurrent._session import Session, TakenOver
from rlnb.networks import core_of


class Recurrence:
    """Runs the `LSTMModule`s and `GRUModule`s of some networks over batches of sequences.

    Two rules hold for "next". A sequence starts there wherever one starts at the root. And a
    module whose state the batch does not store first reads the root's first step, o₀, so that the
    target has the history that the network it trains would have.

    It is false if the networks hold no such module.
    """

    def __init__(self, networks: Iterable[nn.Module], action_key: NestedKey = "action") -> None:
        self.action_key = action_key
        self._readers = [reader for network in networks for reader in find_readers(network)]
        self._warned: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._readers)

    @contextmanager
    def running(self, batch: TensorDictBase, *, states: bool = True) -> Iterator[TensorDictBase]:
        """Apply the rules to any code that calls the networks on `batch`.

        It yields `batch` itself, or a shallow copy if `batch` is locked. Pass `states=False` if
        the code never reads the state that a module writes under "next". That is then left out,
        which keeps the fused kernel across resets.
        """
        with ExitStack() as undo:
            yield self._open(batch, undo, states)

    @torch.compiler.disable
    def sequences(self, batch: TensorDictBase) -> Sequences | None:
        """The layouts and states of `batch`, or None if only `running` can serve it."""
        if not _is_marked(batch):
            return None
        stored: set[nn.Module] = set()
        unrolls: dict[nn.Module, bool] = {}
        for reader in self._readers:
            at_root, in_next = _stores(batch, reader.module), _stores(batch, reader.module, "next")
            if any(at_root) and not all(at_root + in_next):
                return None
            if any(at_root):
                stored.add(reader.module)
            wanted = not any(at_root) and self._obstacle(batch, reader) is None
            if unrolls.setdefault(reader.network, wanted) != wanted:
                return None

        def unrolls_or_warns(network: nn.Module) -> bool:
            if unrolls.get(network):
                return True
            for reader in self._readers:
                if reader.network is network and reader.module not in stored:
                    self._may_unroll(batch, reader)
            return False

        root = Layout.of(batch.get("is_init"), batch.shape[-1])
        self._check_order(batch, root)
        return Sequences(batch, root, stored, unrolls_or_warns)

    @torch.compiler.disable
    def _open(self, batch: TensorDictBase, undo: ExitStack, states: bool) -> TensorDictBase:
        places: dict[RecurrentModule, list[Reader]] = {}
        for reader in self._readers:
            module = reader.module
            if module.recurrent_mode and not isinstance(module.forward, TakenOver):
                places.setdefault(module, []).append(reader)
        if not places or not _is_marked(batch):
            return batch
        locked = batch.is_locked
        if locked:
            batch = batch.copy()
        session = Session(batch, undo, partial(self._may_unroll, batch))
        self._check_order(batch, Layout.of(batch.get("is_init"), batch.shape[-1]))
        session.mark_batch([module for module in places if _lacks_next_state(batch, module)])
        session.take_over(places, states)
        if locked:
            undo.callback(batch.lock_().unlock_)
        return batch

    def _obstacle(self, batch: TensorDictBase, reader: Reader) -> str | None:
        """Why the module cannot be unrolled from o₀, if it cannot."""
        if core_of(reader.module).bidirectional:
            return "is bidirectional"
        for key in reader.inputs:
            if overlap(key, path_of(self.action_key)):
                return f"reads the action {_name(key)}, which the target draws anew at every step"
            if batch.get(key, None) is None:
                return f"reads {_name(key)}, which is not at the root of the batch"
        for other in self._readers:
            if other.module is reader.module and other.chain != reader.chain:
                return "is fed by different modules in different places"
        return None

    def _may_unroll(self, batch: TensorDictBase, reader: Reader) -> bool:
        obstacle = self._obstacle(batch, reader)
        if obstacle is not None:
            self._warn_once(
                "history",
                f"The target cannot be given the true history: the {type(reader.module).__name__} "
                f"{obstacle}, and the batch does not store its state. It starts from zero at "
                '"next" and misses the first observation of each sequence. Let the RNN read only '
                "what the environment gives, such as observations and the previous action, and "
                f"join the rest after it; or store {state_keys(reader.module)} in the batch.",
            )
        return obstacle is None

    def _check_order(self, batch: TensorDictBase, layout: Layout) -> None:
        if "order" in self._warned:
            return
        inputs = dict.fromkeys(key for reader in self._readers for key in reader.inputs)
        inputs.pop(path_of(self.action_key), None)
        key = broken_by(batch, layout, inputs)
        if key is not None:
            self._warn_once(
                "order",
                "The batch looks like shuffled transitions or unmarked slices: along its last "
                f"dimension, {_name(key)} does not go on from one step to the next. A recurrent "
                'network reads that dimension as time. Sample sequences and set "is_init" where '
                "each starts, as SliceSampler does in a TensorDictReplayBuffer; or pass "
                "batch.unsqueeze(-1) to start each step from a stored state.",
            )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            warnings.warn(message, UserWarning, stacklevel=2)
            self._warned.add(topic)


def _name(key: Path) -> str:
    return repr(key[0] if len(key) == 1 else key)


def _is_marked(batch: TensorDictBase) -> bool:
    """Whether `batch` has a time dimension and one "is_init" flag for each step."""
    is_init = batch.get("is_init", None) if isinstance(batch, TensorDictBase) else None
    return is_init is not None and batch.ndim > 0 and is_init.numel() == batch.shape.numel() > 0


def _stores(batch: TensorDictBase, module: RecurrentModule, *under: str) -> list[bool]:
    found = (find(batch, (*under, key) if under else key) for key in state_keys(module))
    return [state is not None and state.is_floating_point() for state in found]


def _lacks_next_state(batch: TensorDictBase, module: RecurrentModule) -> bool:
    at_root = _stores(batch, module)
    if all(at_root):
        return not all(_stores(batch, module, "next"))
    # A state under "next" alone is not a stored one: any earlier call of the module leaves it
    # there, filled with zeros. Half an LSTM's state at the root is for TorchRL to refuse.
    return not any(at_root)
