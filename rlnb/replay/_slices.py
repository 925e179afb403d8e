"""Sampling slices of episodes from an index that follows the writes."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.compiler import is_compiling
from torchrl.data.replay_buffers import samplers

from rlnb._internals.replay import SLICE_METHODS, restore_write_position, stored_in
from rlnb.boundaries import IDS
from rlnb.explaining import Reason
from rlnb.replay._arrays import from_numpy, to_numpy
from rlnb.replay._episodes import LAST, Episodes
from rlnb.replay._flags import Flags, column_of
from rlnb.replay._gaps import close_episodes_before, may_reuse_an_id
from rlnb.replay._paths import SAMPLERS, STORAGES, known_sampler
from rlnb.replay._ring import Ring
from rlnb.replay._rows import TENSORS
from rlnb.versions import outdated, untried

Slices = tuple[tuple[torch.Tensor, ...], dict[Any, Any]]

MOST_QUEUES = 4


class _Dispatching(type(samplers.Sampler)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is SliceSampler and not kwargs.pop("replacement", True):
            return SliceSamplerWithoutReplacement(*args, **kwargs)
        if cls is SliceSampler and kwargs.get("fragmented"):
            return FragmentedSliceSampler(*args, **kwargs)
        return super().__call__(*args, **kwargs)


@known_sampler
class SliceSampler(samplers.SliceSampler, metaclass=_Dispatching):
    """TorchRL's ``SliceSampler``, at a cost that does not grow with the buffer.

    It draws an episode, each that is long enough as often as any other, and then a start within
    it. TorchRL searches every row for the episodes at each sample; this searches the new rows.
    """

    _ring: Ring | None = None
    _index: Any = None  # what is known of the episodes in that ring
    _was_loaded = False
    _may_have_gap = True  # between the newest stored step and the next that is written

    def obstacle(self, storage: Any) -> Reason | None:
        """Why a sample from `storage` would search every row, if it would."""
        found = self._find_signals(storage)
        return found if isinstance(found, Reason) else None

    def _find_signals(self, storage: Any) -> list[torch.Tensor] | Reason:
        """The columns in which TorchRL would look for the ends of episodes."""
        if reason := outdated(SLICE_METHODS):
            return reason
        if type(self) not in SAMPLERS:
            return Reason("sampler", "a subclass may find episodes in its own way.")
        if "static-stop-and-length" in self._cache:
            return Reason("sampler", "its episodes were given once, by ends= or trajectories=.")
        if any(self.span) and not self.strict_length:
            return Reason("span", "with strict_length=False, TorchRL's code draws the slices.")
        if type(storage) not in STORAGES or storage.ndim > 2:
            cause = "episodes are indexed only in tensor storages of one or two dimensions."
            return Reason("storage", cause, "Use LazyTensorStorage or LazyMemmapStorage.")
        stored = stored_in(storage)
        if type(stored) is not TensorDict:
            return Reason("storage", "it holds no plain TensorDict yet.")
        if getattr(self, "_traj_key_auto", False):
            self._resolve_traj_key(storage)
        keys = [self._used_traj_key] if self._fetch_traj else self.end_keys or [self.end_key]
        signals = [column for key in keys if (column := column_of(stored, key)) is not None]
        if not signals or not all(self._is_signal(column, storage.ndim) for column in signals):
            cause = f"{', '.join(map(repr, keys))} is not one id, or one bool, for each step."
            return Reason("sampler", cause, "Name such an entry with traj_key or end_key.")
        ids = None if self._fetch_traj else _ids_in(storage)
        return signals if ids is None else [*signals, ids]

    def _find_start_stop_traj(self, *, end: Any = None, storage: Any = None, **rest: Any) -> Any:
        """On the general path too, an episode ends where the collector's id changes."""
        if end is not None and (ids := _ids_in(storage)) is not None and end.ndim == ids.ndim:
            ids = ids[: len(end)]
            end = end.bool() | (ids != ids.roll(-1, 0)).to(end.device)
        return super()._find_start_stop_traj(end=end, storage=storage, **rest)

    def _is_signal(self, column: Any, ndim: int) -> bool:
        if type(column) not in TENSORS:
            return False
        if self._fetch_traj:
            return column.ndim == ndim and column.dtype is not torch.bfloat16
        return column.dtype is torch.bool and column.shape[ndim:].numel() == 1

    def _current_ring(self, storage: Any) -> Ring | None:
        """The ring of `storage`, or None for the general path. A new ring has no index yet."""
        if self._was_loaded and not untried():
            restore_write_position(self, storage)
            self._was_loaded = False
        if is_compiling() or isinstance(signals := self._find_signals(storage), Reason):
            return None
        if self._ring is None or not self._ring.is_current(storage, signals):
            self._ring = Ring(storage, signals, self._fetch_traj)
            self._index = None
        return self._ring if self._ring.now else None

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        self._follow_write(index, storage)
        super().mark_update(index, storage=storage)

    def _follow_write(self, index: Any, storage: Any) -> None:
        if not untried() and type(storage) in STORAGES:
            if self._may_have_gap:
                self._may_have_gap = not close_episodes_before(index, storage, self.traj_key, True)
            elif may_reuse_an_id(index, _ids_in(storage)):
                close_episodes_before(index, storage, self.traj_key, False)
        self._was_loaded = False
        if self._ring is not None:
            self._ring.follow_write(index)

    def _episodes(self, ring: Ring, shortest: int) -> np.ndarray:
        """There is one queue for each length in use, since the batch size may set the length."""
        if self._index is None or (shortest not in self._index and len(self._index) >= MOST_QUEUES):
            self._index = {}
        if shortest not in self._index:
            self._index[shortest] = Episodes(ring, shortest)
        return self._index[shortest].catch_up()

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        if (ring := self._current_ring(storage)) is None:
            return super().can_sample(storage, batch_size)
        length, _ = self._adjusted_batch_size(batch_size)
        return self._episodes(ring, length if self.strict_length else 1).size > 0

    def sample(self, storage: Any, batch_size: int) -> Slices:
        if (ring := self._current_ring(storage)) is None:
            return super().sample(storage, batch_size)
        batch_size *= self._batch_size_multiplier or 1
        length, count = self._adjusted_batch_size(batch_size)
        episodes = self._episodes(ring, length if self.strict_length else 1)
        if not episodes.size:
            raise too_short(length)
        draw = {"generator": self._rng, "device": ring.signals[0].device}
        chosen = to_numpy(torch.randint(episodes.shape[1], (count,), **draw))
        # TorchRL numbers the episodes from row 0, and the queue from the oldest.
        row_0 = episodes[LAST].searchsorted((ring.now - 1) // ring.capacity * ring.capacity)
        first, last, lanes = episodes[:, (chosen + row_0) % episodes.shape[1]]
        first = np.maximum(first, ring.oldest)
        if any(self.span) or self._pads(ring, episodes.shape[1], length):
            slices = self._padded_or_spanning(ring, first, last, lanes, length)
        else:
            lengths = length if self.strict_length else np.minimum(last - first + 1, length)
            fractions = to_numpy(torch.rand(count, **draw))
            offsets = fractions * (last - first + (2 - lengths)).astype(fractions.dtype)
            slices = self._slices(ring, first + offsets.astype(np.int64), lanes, lengths)
        self._warn_if_short_batch(slices[0], batch_size)
        return slices

    def _pads(self, ring: Ring, episodes: int, length: int) -> bool:
        if self.strict_length or self.output_layout == "batch_time":
            return not self.strict_length
        # TorchRL pads, and adds the mask, only while some episode in the buffer is short.
        return self.pad_output and self._episodes(ring, length).shape[1] < episodes

    def _slices(self, ring: Ring, first: np.ndarray, lanes: np.ndarray, lengths: Any) -> Slices:
        """The rows of slices that start at the steps `first`, and the flags at their borders."""
        if isinstance(lengths, np.ndarray):
            stops = lengths.cumsum()
            steps = (first - stops + lengths).repeat(lengths) + np.arange(stops[-1])
            borders: tuple[Any, Any] = stops - lengths, stops - 1
        else:
            steps = (first[:, None] + np.arange(lengths)).reshape(-1)
            borders = slice(0, None, lengths), slice(lengths - 1, None, lengths)
        rows = [steps % ring.capacity]
        if ring.storage.ndim > 1:
            rows.append(lanes.repeat(lengths))
        device = ring.signals[0].device
        index = tuple(from_numpy(part, device) for part in rows)
        flags = Flags(stored_in(ring.storage), index)
        if self.output_layout == "flat":
            return index, flags.at_borders(*borders, self.truncated_key, self.init_key)
        return self._finalize_index(
            index=torch.stack(index, -1),
            num_slices=len(first),
            seq_length=int(lengths),
            target_seq_length=None,
            mask_flat=None,
            storage=flags,
        )

    def _padded_or_spanning(
        self, ring: Ring, first: np.ndarray, last: np.ndarray, lanes: np.ndarray, length: int
    ) -> Slices:
        """TorchRL's code places the slices, in the episodes that were drawn."""
        device = ring.signals[0].device
        starts = np.column_stack([first % ring.capacity, lanes][: ring.storage.ndim])
        sizes = torch.from_numpy(last - first + 1).to(device)
        return self._get_index(
            lengths=sizes,
            start_idx=torch.from_numpy(starts).to(device),
            stop_idx=None,
            seq_length=length if self.strict_length else sizes.clamp_max(length),
            num_slices=len(first),
            storage_length=ring.capacity,
            traj_idx=torch.arange(len(first), device=device),
            target_seq_length=None if self.strict_length else length,
            storage=Flags(stored_in(ring.storage)),
        )

    def loads(self, path: Any) -> None:
        self._was_loaded = self._may_have_gap = True
        super().loads(path)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._was_loaded = self._may_have_gap = True
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ring": None, "_index": None, "_may_have_gap": True}


@known_sampler
class SliceSamplerWithoutReplacement(samplers.SliceSamplerWithoutReplacement, SliceSampler):
    """What `SliceSampler(replacement=False)` builds. TorchRL's code draws the slices."""

    def _find_signals(self, storage: Any) -> Reason:
        return Reason("replacement=False", "TorchRL's code searches every row for the episodes.")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._was_loaded = self._may_have_gap = True
        super().load_state_dict(state_dict)

    def loads(self, path: Any) -> None:
        self._was_loaded = self._may_have_gap = True
        super().loads(path)


@known_sampler
class FragmentedSliceSampler(SliceSampler):
    """What `SliceSampler(fragmented=True)` builds. TorchRL keeps an index of its own for it."""

    sample = samplers.SliceSampler.sample

    def _find_signals(self, storage: Any) -> Reason:
        return Reason("fragmented=True", "TorchRL's code joins the pieces of each episode.")


def _ids_in(storage: Any) -> torch.Tensor | None:
    ids: Any = column_of(stored_in(storage), IDS) if type(storage) in STORAGES else None
    return ids if type(ids) in TENSORS and ids.ndim == storage.ndim else None


def too_short(length: int) -> RuntimeError:
    return RuntimeError(
        f"Did not find a single trajectory with sufficient length for slices of {length} steps. "
        "Collect more steps first, ask for shorter slices, or pass strict_length=False."
    )
