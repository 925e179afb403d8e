"""Uniform buffers against TorchRL's: the same rows, the same books, the same stored state."""

import copy
import pickle
import threading

import pytest
import torch
import torchrl.data
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorStack, lazy_stack, tensorclass
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ListStorage, RoundRobinWriter
from torchrl.data import SamplerWithoutReplacement as WithoutReplacement
from torchrl.envs import Compose, ObservationNorm

import rlnb
from tests.replay.support import assert_same, books, operations, pair, steps

NAMES = ["ReplayBuffer", "TensorDictReplayBuffer"]
ACTIONS = st.tuples(
    st.sampled_from(["extend", "extend", "add", "sample", "empty"]), st.integers(1, 10)
)


def both(buffers, call):
    expected, actual = map(call, buffers)
    assert_same(actual, expected)
    return actual


@settings(max_examples=40)
@given(
    name=st.sampled_from(NAMES),
    kind=st.sampled_from([LazyTensorStorage, LazyMemmapStorage]),
    sampler=st.sampled_from([None, WithoutReplacement]),
    actions=st.lists(ACTIONS, min_size=4, max_size=12),
)
def test_any_history_gives_torchrls_rows_and_books(name, kind, sampler, actions):
    buffers = pair(name, lambda: kind(10), sampler=sampler)
    for number, (action, size) in enumerate(actions):
        data = steps(size, 100 * number)
        if action == "sample" and len(buffers[0]):
            (expected, said), (actual, info) = (each.sample(size, True) for each in buffers)
            assert_same(actual, expected)
            assert_same(info, said)
        elif action == "empty":
            both(buffers, lambda buffer: buffer.empty())
        elif action != "sample":
            data = data[0] if action == "add" else data
            both(buffers, lambda buffer: getattr(buffer, action)(data))  # noqa: B023
            assert "index" not in data
            both(buffers, lambda buffer: buffer[:])
        assert books(buffers[1]) == books(buffers[0])
        assert len({buffer.storage._mutation_revision for buffer in buffers}) == 1


def test_the_global_seed_draws_torchrls_rows():
    def draw(library):
        buffer = library.TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=8)
        buffer.extend(steps(30))
        torch.manual_seed(3)
        return buffer.sample().set("afterwards", torch.rand(8))

    both([torchrl.data, rlnb], draw)


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
def test_the_operations_of_a_read_and_a_write(kind):
    buffer = rlnb.TensorDictReplayBuffer(storage=kind(100), batch_size=8)
    data = steps(4)
    buffer.extend(data)
    assert operations(buffer.sample) == 1 + 5  # the draw; four entries and the index
    # The rows; for each entry a view and a check of its shape; one copy.
    assert operations(lambda: buffer.extend(data)) == 1 + 2 * 5 + 1


def test_a_batch_shares_no_memory_with_the_buffer_or_the_next_batch():
    buffer = rlnb.TensorDictReplayBuffer(storage=LazyTensorStorage(4), batch_size=4)
    data = steps(4)
    for _ in range(2):
        buffer.extend(data)
    first, second = buffer.sample(), buffer.sample()
    first.zero_(), data.zero_()
    assert_same(buffer[:].exclude("index"), steps(4).to("cpu"))
    assert_same(second.exclude("index"), steps(4)[second["time"]].to("cpu"))


@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_epoch_without_replacement_is_torchrls(prefetch, drop_last):
    options = {"sampler": lambda: WithoutReplacement(drop_last), "batch_size": 3}
    buffers = pair(**options)[0], pair(**options, prefetch=prefetch)[1]
    for epoch in range(3):
        both(buffers, lambda buffer: buffer.extend(steps(10, 10 * epoch)))  # noqa: B023
        seen = both(buffers, lambda buffer: torch.cat(list(buffer)))
        assert len(seen["time"].unique()) == (9 if drop_last else 10)


def test_small_batches_are_prefetched_without_a_thread_and_in_order():
    buffers = pair(batch_size=4)[0], pair(batch_size=4, prefetch=3)[1]
    threads = threading.active_count()
    both(buffers, lambda buffer: buffer.extend(steps(10)))
    for _ in range(6):
        both(buffers, lambda buffer: buffer.sample())
    assert threading.active_count() <= threads
    assert buffers[1].stats()["prefetch_queue_size"] == 3


def test_transforms_are_prefetched_in_threads():
    ran_in = set()

    def transform(batch):
        ran_in.add(threading.get_ident())
        return batch

    buffer = pair(batch_size=4, prefetch=2, transform=transform)[1]
    buffer.extend(steps(10))
    batches = [buffer.sample() for _ in range(4)]
    buffer.shutdown()
    assert ran_in > {threading.get_ident()}
    assert all(torch.equal(batch["time"], batch["index"]) for batch in batches)


@tensorclass
class Step:
    time: torch.Tensor


def normalise():
    keys = {"in_keys": ["observation"], "in_keys_inv": ["time"], "out_keys_inv": ["time"]}
    return Compose(
        ObservationNorm(1.0, 2.0, **keys), lambda batch: batch.set("seen", batch["time"])
    )


def with_text(data):
    return data.set("text", NonTensorStack(*(f"step {time}" for time in data["time"].tolist())))


def in_lanes(data):
    return torch.stack([data, data.clone().set("time", -data["time"])]).refine_names(None, "time")


VARIANTS = {
    "transforms": ({"transform_factory": normalise}, None),
    "collate_fn": ({"collate_fn": lambda batch: batch.reshape(-1, 2)}, None),
    "shared": ({"shared": True}, None),
    "compilable": ({"storage": lambda: LazyTensorStorage(10, compilable=True)}, None),
    "consolidated": ({"storage": lambda: LazyTensorStorage(10, consolidated=True)}, None),
    "no device": ({"storage": lambda: LazyTensorStorage(10, device="auto")}, None),
    "generations": ({"writer": lambda: RoundRobinWriter(track_generations=True)}, None),
    "a list": ({"storage": lambda: ListStorage(10)}, None),
    "two dimensions": ({"storage": lambda: LazyTensorStorage(20, ndim=2)}, in_lanes),
    "rows of steps": ({}, in_lanes),
    "strings": ({}, with_text),
    "a lazy stack": ({}, lambda data: lazy_stack(list(data.unbind(0)))),
    "locked": ({}, lambda data: data.lock_()),
    "an index of its own": ({}, lambda data: data.set("index", data["time"] * 2)),
    "a wider group": ({}, lambda data: data.set("team", torch.stack([data["next"]] * 3, 1))),
    "gradients": ({}, lambda data: data.set("value", data["observation"].requires_grad_() * 2)),
    "small types": (
        {},
        lambda data: data.set("a", data["time"].bfloat16()).set("b", data["time"].byte()),
    ),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_options_and_odd_data_give_torchrls_result(name, variant):
    options, change = VARIANTS[variant]
    if variant == "collate_fn" and name != "ReplayBuffer":
        options = {"collate_fn": lambda batch: batch.unsqueeze(1)}
    buffers = pair(name, **options)
    for first in range(0, 16, 4):
        data = (change or copy.copy)(steps(4, first))
        both(buffers, lambda buffer: buffer.extend(data))  # noqa: B023
        batch = both(buffers, lambda buffer: buffer.sample(6))
    assert books(buffers[1]) == books(buffers[0])
    assert batch.requires_grad == (variant == "gradients")


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"a": (x, x + 1)}, lambda x: Step(x, batch_size=[4])]
)
def test_tensors_trees_and_tensorclasses(wrap):
    buffers = pair("ReplayBuffer")
    for first in range(0, 16, 4):
        both(buffers, lambda buffer: buffer.extend(wrap(torch.arange(4) + first)))  # noqa: B023
    expected, actual = (buffer.sample(5) for buffer in buffers)
    assert_same(getattr(actual, "time", actual), getattr(expected, "time", expected))


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
def test_entries_that_come_and_go_are_kept_as_torchrl_keeps_them(kind):
    """A policy's own outputs appear only after the random frames at the start."""
    buffers = pair(storage=lambda: kind(8))
    later = steps(4).set("loc", torch.ones(4, 2)).set(("next", "hidden"), torch.ones(4))
    for data in (steps(4), later, later, steps(3, 50).exclude("observation")):
        both(buffers, lambda buffer: buffer.extend(data))  # noqa: B023
        both(buffers, lambda buffer: buffer[:])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(3,), (1,), (), (1, 2)])
@pytest.mark.parametrize(
    "variant", ["locked", "transforms", "two dimensions", "a lazy stack", "shared"]
)
def test_an_entry_of_another_shape_is_named_and_nothing_is_written(name, shape, variant):
    options, change = VARIANTS[variant]
    change = change or copy.copy
    buffer = pair(name, **options)[1]
    for _ in range(3):
        buffer.extend(change(steps(4)))
    rows, before = buffer.storage[:].clone(), books(buffer)
    bad = steps(4, 100).set(("next", "observation"), torch.zeros(4, *shape))
    with pytest.raises(RuntimeError, match=r"\('next', 'observation'\).*shape \[(2, )?2\]"):
        buffer.extend(change(bad))
    if variant == "locked":
        with pytest.raises(RuntimeError, match="'observation'"):
            buffer.add(bad[0])
    assert books(buffer) == before
    assert_same(buffer.storage[:].clone(), rows)


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("on_disk", [False, True])
def test_saved_state_loads_both_ways(kind, way, on_disk, tmp_path):
    options = {"storage": lambda: kind(10), "sampler": WithoutReplacement, "batch_size": 3}
    source, target = pair(**options)[::way]
    target.extend(steps(2, 500))
    for first in (0, 7):
        source.extend(steps(7, first))
    source.sample()
    if on_disk:
        source.dumps(tmp_path), target.loads(tmp_path)
    else:
        target.load_state_dict(source.state_dict())
    for _ in range(3):
        both([source, target], lambda buffer: buffer.extend(steps(3, 50)))
        both([source, target], lambda buffer: buffer.sample())


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))]
)
def test_a_copy_goes_on_with_its_prefetched_batches(clone):
    buffer = pair(batch_size=4, prefetch=2)[1]
    buffer.extend(steps(10))
    buffer.sample()
    buffers = buffer, clone(buffer)
    for _ in range(4):
        both(buffers, lambda buffer: buffer.extend(steps(3, 50)))
        both(buffers, lambda buffer: buffer.sample())


def test_a_waiting_reader_wakes_when_rows_arrive():
    buffer = rlnb.ReplayBuffer(
        storage=LazyTensorStorage(10), sampler=WithoutReplacement(True), batch_size=4
    )
    buffer.extend(torch.arange(2))
    threading.Timer(0.05, buffer.extend, [torch.arange(2, 4)]).start()
    assert sorted(buffer.sample(wait=True, timeout=120).tolist()) == [0, 1, 2, 3]


def test_torchrls_own_errors_and_warnings_stay():
    buffer = rlnb.TensorDictReplayBuffer(storage=LazyTensorStorage(10), batch_size=2)
    with pytest.raises(RuntimeError, match="empty storage"):
        buffer.sample()
    buffer.extend(steps(4))
    with pytest.warns(UserWarning, match="conflicting batch_sizes"):
        assert len(buffer.sample(3)) == 3
    with pytest.warns(UserWarning, match="not prioritized"):
        buffer.extend(steps(4).set("td_error", torch.ones(4)))
    buffer.empty()
    with pytest.raises(RuntimeError, match="empty storage"):
        buffer.sample()
    assert isinstance(buffer, rlnb.ReplayBuffer)


def test_gradients_flow_through_the_buffer_as_in_torchrl():
    def gradient(buffer):
        weight = torch.ones(2, requires_grad=True)
        for first in range(0, 12, 3):
            data = steps(3, first)
            buffer.extend(data.set("observation", data["observation"] * weight))
        return torch.autograd.grad(buffer.sample(20)["observation"].sum(), weight)

    both(pair(), gradient)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.11 cannot trace TorchRL's buffer")
def test_torch_compile_traces_torchrls_code():
    def storage():
        return LazyTensorStorage(10, compilable=True)

    buffers = [
        library.TensorDictReplayBuffer(storage=storage(), batch_size=4, compilable=True)
        for library in (torchrl.data, rlnb)
    ]

    def turn(buffer):
        buffer.extend(steps(3))
        compiled = torch.compile(
            lambda data: (buffer.extend(data), buffer.sample()), backend="eager"
        )
        torch.manual_seed(0)
        return compiled(steps(3, 3))[1]

    both(buffers, turn)
