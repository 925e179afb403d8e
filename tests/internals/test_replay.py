"""The private names of TorchRL that the replay buffers use."""

import logging

import pytest
import torch
from torchrl import data as torchrl
from torchrl._extension import EXTENSION_WARNING

from rlnb._internals import replay


def buffer(rows=3):
    result = torchrl.ReplayBuffer(storage=torchrl.LazyTensorStorage(5), generator=torch.Generator())
    result.extend(torch.arange(rows))
    return result


def test_reading_the_books():
    stock = buffer()
    storage, writer = stock.storage, stock.writer
    assert replay.stored_in(storage).shape == (5,)
    assert (replay.length_of(storage), replay.cursor_of(writer)) == (3, 3)
    assert (replay.newest_row_of(storage), replay.revision_of(storage)) == (2, 1)
    assert replay.writers_of(storage) == [writer]
    assert replay.generator_of(storage) is stock._rng
    assert replay.is_default_collate(stock._collate_fn)
    assert replay.batches_left(stock.sampler) > 2**60
    assert not replay.has_generations(writer) and not replay.has_transforms(stock.transform)
    assert replay.has_transforms(stock.append_transform(lambda batch: batch + 1).transform)
    assert replay.transform_sample(stock.transform, torch.ones(1)) == 2


def test_recording_a_write_leaves_the_state_that_torchrl_leaves():
    def state(thing):
        left_out = ("_storage", "_attached_entities_list", "_checkpointer")
        return {
            key: str(value) for key, value in thing.__getstate__().items() if key not in left_out
        }

    stock, ours = buffer(), buffer()
    rows = stock.extend(torch.arange(2))
    replay.record_write(ours.writer, ours.storage, rows, 3, 2)
    assert (state(ours.storage), state(ours.writer)) == (state(stock.storage), state(stock.writer))


def test_only_the_extension_warning_is_held_back():
    def passes(message):
        return bool(logging.getLogger("torchrl").filter(logging.makeLogRecord({"msg": message})))

    with replay.without_extension_warning():
        assert not passes(EXTENSION_WARNING) and passes("another")
    assert passes(EXTENSION_WARNING)


INHERITED = {
    buffer: "_add _batch_size _collate_fn _dim_extend _extend _futures_lock _initialized "
    "_maybe_make_storage _pin_memory _prefetch _prefetch_cap _prefetch_queue _readiness_condition "
    "_replay_lock _sample _sample_call_count_value _sample_dependency _sample_unit "
    "_sampled_item_count_value _service_shutdown _transform _warned_batch_size_conflict",
    lambda: torchrl.SliceSampler(slice_len=2): "_adjusted_batch_size _batch_size_multiplier _cache "
    "_fetch_traj _finalize_index _get_index _resolve_traj_key _rng _set_sample_names "
    "_traj_key_auto _used_traj_key _warn_if_short_batch",
    lambda: torchrl.PrioritizedSampler: "_STATE_SCHEMA_VERSION _init _max_priority "
    "_maybe_init_from_storage",
}


@pytest.mark.parametrize("make", INHERITED)
def test_what_the_subclasses_inherit(make):
    thing = make()
    assert [name for name in INHERITED[make].split() if not hasattr(thing, name)] == []
