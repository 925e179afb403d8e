"""`rlnb.explain(buffer)`, and `rlnb.explain(buffer, data)` for the data that it is extended by."""

from collections.abc import Iterator
from typing import Any

from tensordict import TensorDict
from torchrl import data as torchrl
from torchrl.data.replay_buffers import samplers

from rlnb._internals.containers import entries_of, is_locked
from rlnb._internals.replay import keeps_highest_priority, stored_in
from rlnb.explaining import Explanation, Reason, explain
from rlnb.replay._buffers import ReplayBuffer
from rlnb.replay._rows import TENSORS
from rlnb.replay._slices import SliceSampler
from rlnb.versions import untried

_BUFFERS = (
    torchrl.TensorDictPrioritizedReplayBuffer,
    torchrl.TensorDictReplayBuffer,
    torchrl.ReplayBuffer,
)
_SAMPLERS = (samplers.PrioritizedSliceSampler, samplers.SliceSampler)


@explain.register(torchrl.ReplayBuffer)
def _explain_buffer(buffer: Any, data: Any = None) -> Explanation:
    subject = f"This {type(buffer).__name__}"
    if reason := untried():
        return Explanation(subject, False, (reason,))
    if isinstance(buffer, ReplayBuffer):
        reads, writes = [buffer.read_obstacle()], [buffer.write_obstacle()]
        if writes == [None] and (stored := stored_in(buffer.storage)) is not None:
            writes = list(_unfit_entries(stored, stored if data is None else data))
    elif type(buffer) in _BUFFERS:
        cure = f"Use rlnb.{type(buffer).__name__}."
        reads = writes = [Reason("buffer", "its class is TorchRL's own.", cure)]
    else:
        cure = "Use rlnb.ReplayBuffer or rlnb.TensorDictReplayBuffer, or derive the class from one."
        return Explanation(subject, False, (Reason("buffer", "rlnb has no such class.", cure),))
    if buffer.initialized:
        reads = [*reads, *_sampler_reasons(buffer.sampler, buffer.storage)]
    reasons = tuple(dict.fromkeys(reason for reason in [*reads, *writes] if reason))
    paths = {"sample": reads, "extend": writes}
    facts = {call: "general path" if any(found) else "fast path" for call, found in paths.items()}
    return Explanation(subject, not reasons, reasons, facts)


def _sampler_reasons(sampler: Any, storage: Any) -> Iterator[Reason | None]:
    if isinstance(sampler, SliceSampler):
        if len(storage):  # until then, nobody knows which entries it will hold
            yield sampler.obstacle(storage)
    elif type(sampler) in _SAMPLERS and not sampler.fragmented:
        cause = "TorchRL's class searches every row for episodes after each write."
        yield Reason("sampler", cause, f"Use rlnb.{type(sampler).__name__}.")
    if keeps_highest_priority(sampler):
        cause = "every row is searched whenever the highest priority is replaced."
        yield Reason("max_priority_within_buffer", cause, "Leave it False.")


def _unfit_entries(column: Any, value: Any, path: tuple[str, ...] = ()) -> Iterator[Reason]:
    """The entries that `write` would refuse."""
    where = f"the entry {path[0] if len(path) == 1 else path!r}" if path else "the data"
    if type(column) is TensorDict and type(value) is TensorDict:
        columns = entries_of(column)
        for key, inner in entries_of(value).items():
            if key in columns or not is_locked(column):
                yield from _unfit_entries(columns.get(key), inner, (*path, key))
    elif column is None:
        yield Reason(where, "it is new, so TorchRL's code makes a column for it, once.")
    elif type(column) not in TENSORS or type(value) not in TENSORS:
        odd = value if type(column) in (*TENSORS, TensorDict) else column
        cause = f"a {type(odd).__name__} is neither a tensor nor a plain TensorDict."
        yield Reason(where, cause, "Store plain tensors, or leave it out.")
    elif column.dtype is not value.dtype:
        yield Reason(where, f"it is {value.dtype}, and stored as {column.dtype}.", "Cast it first.")
    elif column.requires_grad or value.requires_grad:
        yield Reason(where, "it requires a gradient, so the buffer keeps its graph.", "Detach it.")
