"""Each private name that `containers` uses, pinned against tensordict's public behaviour."""

import copy
import pickle

import pytest
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    lazy_stack,
)
from tensordict.nn import TensorDictParams

from rlnb._internals import containers


class Pose(TensorClass):
    position: torch.Tensor
    label: str
    speed: torch.Tensor | None = None


def named():
    return TensorDict(a=torch.ones(3, 2), text="hi", batch_size=[3], device="cpu", names=["time"])


def ragged():
    members = [TensorDict(a=torch.ones(3, width), batch_size=[3]) for width in (1, 2)]
    return LazyStackedTensorDict(*members, stack_dim=1, stack_dim_name="agent")


def test_getters_agree_with_the_public_properties():
    data = named()
    assert containers.entries_of(data)["a"] is data["a"]
    assert type(containers.entries_of(data)["text"]) is NonTensorData
    assert containers.batch_size_of(data) == data.batch_size
    assert containers.device_of(data) == data.device
    assert containers.names_of(data) == ["time"]
    assert containers.names_of(TensorDict(batch_size=[3])) is None
    assert not containers.is_locked(data)
    assert containers.is_locked(data.lock_())
    assert containers.stack_name_of(ragged()) == "agent"


def test_entries_are_live():
    data = named()
    containers.entries_of(data)["b"] = torch.zeros(3)
    assert "b" in data


def test_a_new_tensordict_has_the_state_of_a_constructed_one():
    data = named()
    entries = dict(containers.entries_of(data))
    for built in (
        containers.new_like(data, entries),
        containers.new_tensordict(entries, data.batch_size, data.device, ["time"]),
    ):
        assert vars(built).keys() == vars(data).keys()
        assert containers.entries_of(built) is entries
        for twin in (built, copy.deepcopy(built), pickle.loads(pickle.dumps(built))):
            assert (twin.batch_size, twin.device, twin.names) == ((3,), data.device, ["time"])
            assert twin["text"] == "hi"
        with pytest.raises(RuntimeError, match="batch dimension mismatch"):
            built["wrong"] = torch.zeros(4)


def test_a_new_tensordict_is_unlocked_and_can_be_locked():
    built = containers.new_like(named().lock_(), {})
    built["b"] = torch.zeros(3)
    with pytest.raises(RuntimeError, match="locked"):
        built.lock_().set("c", torch.zeros(3))


@pytest.mark.parametrize(
    "rename",
    [
        lambda data: data.rename_("step"),
        lambda data: data.rename_(time="step"),
        lambda data: setattr(data, "names", ["step"]),
        lambda data: setattr(data, "batch_size", [3, 2]),
        lambda data: setattr(data, "batch_size", []),
        lambda data: data.names.append("extra"),
    ],
)
def test_shared_names_are_never_edited_in_place(rename):
    data = named().exclude("text")
    rename(containers.new_like(data, dict(containers.entries_of(data))))
    assert data.names == ["time"]


def test_new_stacks_have_the_state_of_a_constructed_one():
    stack = ragged()
    for built in (
        containers.new_stack(stack.tensordicts, 1, "agent"),
        containers.new_stack_like(stack, list(stack.tensordicts)),
    ):
        assert vars(built).keys() == vars(stack).keys()
        assert (built.batch_size, built.stack_dim, built.names) == ((3, 2), 1, [None, "agent"])
        assert built[:, 1]["a"].shape == (3, 2)
        assert not built.is_locked


def test_plain_stacks():
    assert containers.is_plain_stack(ragged())
    assert not containers.is_plain_stack(named())
    assert not containers.is_plain_stack(LazyStackedTensorDict())
    seen = []

    def look(row):
        seen.append((type(row), containers.is_plain_stack(row)))
        return row["a"]

    torch.vmap(look)(lazy_stack([TensorDict(a=torch.ones(2))] * 2))
    assert seen == [(LazyStackedTensorDict, False)]


def test_tensorclass_round_trip():
    pose = Pose(position=torch.ones(3), label="left", batch_size=[3])
    storage = containers.tensorclass_storage(pose)
    assert storage["position"] is pose.position
    assert isinstance(containers.tensorclass_extras(pose), dict)
    moved = storage.copy().set("position", torch.zeros(3)).set("speed", torch.ones(3))
    rebuilt = containers.new_tensorclass_like(pose, moved)
    assert type(rebuilt) is Pose
    assert (rebuilt.label, rebuilt.position.sum(), rebuilt.speed.sum()) == ("left", 0, 3)
    assert pose.speed is None


def test_building_traces_without_a_graph_break():
    def double(data):
        entries = containers.entries_of(data)
        return containers.new_like(data, {key: 2 * value for key, value in entries.items()})

    data = named().exclude("text")
    result = torch.compile(double, backend="eager", fullgraph=True)(data)
    assert (result == 2).all()
    assert result.names == ["time"]


def test_tensorclass_fields():
    pose = Pose(position=torch.ones(3), label="left")
    assert containers.tensorclass_fields(pose) == {"position", "label", "speed"}


def test_stacks_of_non_tensor_data_have_members_and_keep_their_class():
    words = NonTensorStack("a", "b")
    assert containers.has_members(words)
    assert containers.has_members(ragged())
    assert not containers.has_members(LazyStackedTensorDict())
    assert not containers.has_members(named())
    flipped = containers.restack(words, words.tensordicts[::-1], 0, None)
    assert (type(flipped), flipped.tolist()) == (NonTensorStack, ["b", "a"])
    assert type(containers.restack(ragged(), ragged().tensordicts, 0, None)) is type(ragged())


class Mine(TensorDict):
    pass


def test_read_and_rebuild_serve_any_kind_of_tensordict():
    weight = torch.nn.Parameter(torch.ones(3))
    for kind, stand_in in [(Mine, Mine), (TensorDictParams, TensorDict)]:
        data = kind(TensorDict(weight=weight, batch_size=[3]))
        assert containers.read(data)["weight"] is weight
        assert containers.read_names(data) is None
        built = containers.rebuild(data, {"b": torch.ones(2)}, torch.Size([2]), None, ["row"])
        assert (type(built), built.batch_size, built["b"].sum()) == (stand_in, (2,), 2)
        assert containers.read_names(built) == ["row"]


def test_copy_containers_shares_tensors_and_nothing_else():
    data = TensorDict(
        plain=named(),
        lazy=ragged(),
        pose=Pose(position=torch.ones(3), label="left", batch_size=[3]),
        words=NonTensorStack("a", "b", "c"),
        batch_size=[3],
    ).lock_()
    twin = containers.copy_containers(data)
    assert twin["plain", "a"] is data["plain", "a"]
    assert twin["lazy"].names[1] == "agent"
    assert vars(twin.get(("plain", "text"))).keys() == vars(named().get("text").copy()).keys()
    twin.get(("plain", "text")).data = "bye"
    twin["lazy"][:, 0]["b"] = torch.ones(3)
    twin["pose"].label = "right"
    twin.get("words")[0] = "z"
    assert (data["plain", "text"], data["pose"].label) == ("hi", "left")
    assert data["words"] == ["a", "b", "c"]
    assert "b" not in data["lazy"][:, 0]


def test_copy_containers_of_memory_mapped_text(tmp_path):
    assert containers.copy_containers(named().memmap(tmp_path))["text"] == "hi"
