import copy
import cProfile
import gc
import itertools
import pickle
import pstats
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    UnbatchedTensor,
    is_tensor_collection,
    is_tensorclass,
    lazy_stack,
)
from tensordict.utils import is_non_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import GymEnv, StepCounter, TransformedEnv
from torchrl.envs.utils import step_mdp as torchrl_step_mdp

from rlnb.mdp import step_mdp

FLAG_NAMES = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")
ALL_FLAGS = [
    dict(zip(FLAG_NAMES, values, strict=True))
    for values in itertools.product([True, False], repeat=4)
]
GROUPED = {
    "reward_keys": ["reward", ("agents", "reward")],
    "done_keys": ["done", ("agents", "done")],
    "action_keys": ["action", ("agents", "action")],
}


def group(keys, batch=(), width=2, **entries):
    return TensorDict({**{key: torch.randn(*batch, width) for key in keys}, **entries}, batch)


def transition(batch=(), width=2):
    def moment(*keys):
        return group(keys, batch, width, agents=group(keys, (*batch, 3), width))

    data = moment("obs", "done", "action", "memory")
    return data.set("next", moment("obs", "done", "reward"))


def team(widths, *keys, dim=0, batch=()):
    return lazy_stack([group(keys, batch, width) for width in widths], dim)


def outline(value):
    """Structure, metadata and values, in a form that == compares."""
    if is_non_tensor(value):
        return value.tolist()
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, LazyStackedTensorDict):
        return value.stack_dim, value.batch_size, [outline(member) for member in value.tensordicts]
    entries = {key: outline(entry) for key, entry in value.items()}
    return type(value), value.batch_size, value.device, value.names, entries


def containers_in(value):
    if not is_tensor_collection(value):
        return set()
    if isinstance(value, LazyStackedTensorDict):
        own, children = value.tensordicts, value.tensordicts
    elif is_tensorclass(value):
        own, children = value._non_tensordict, [value._tensordict]
    else:
        own, children = value._tensordict, value._tensordict.values()
    return {id(value), id(own)}.union(*map(containers_in, children))


class RefuseCopies(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.is_view, f"{operator} is not a view"
        return operator(*args, **(kwargs or {}))


def step(data, **options):
    """step_mdp, with its three promises checked."""
    before = outline(data)
    with RefuseCopies():
        result = step_mdp(data, **options)
    assert outline(data) == before
    assert not containers_in(result) & containers_in(data)
    return result


def assert_as_torchrl(data, **options):
    assert outline(step(data, **options)) == outline(torchrl_step_mdp(data, **options))


def test_a_small_example():
    data = TensorDict(obs=0, action=1, memory=2, next={"obs": 3, "reward": 4, "done": True})
    result = step(data)
    assert result.to_dict() == {"obs": 3, "memory": 2, "done": True}
    assert result["obs"] is data["next", "obs"]
    assert result["memory"] is data["memory"]


@pytest.mark.parametrize("flags", ALL_FLAGS)
def test_every_flag_on_dense_and_lazy_transitions(flags):
    assert_as_torchrl(transition(), **flags)
    assert_as_torchrl(transition((4, 2)).to("cpu").rename("env", "time"), **flags, **GROUPED)
    for dim in (0, 1):
        stack = lazy_stack([transition((2,), width) for width in (1, 2, 3)], dim)
        assert_as_torchrl(stack, **flags, **GROUPED)
        assert_as_torchrl(lazy_stack([stack, stack.clone()], 1), **flags, **GROUPED)


LEAVES, GROUPS = ["obs", "action", "reward", "done", "text"], ["agents", "sensors"]
trees = st.recursive(
    st.just({}),
    lambda inner: st.builds(
        lambda leaves, groups: {**dict.fromkeys(leaves), **groups},
        st.lists(st.sampled_from(LEAVES)),
        st.dictionaries(st.sampled_from(GROUPS), inner),
    ),
    max_leaves=6,
)
keys = st.lists(
    st.one_of(
        st.sampled_from(LEAVES + GROUPS),
        st.tuples(st.sampled_from(GROUPS), st.sampled_from(LEAVES + GROUPS)),
    ),
    max_size=3,
)


def grow(tree, batch):
    data = TensorDict(batch_size=batch)
    for key, inside in tree.items():
        if inside is not None:
            data[key] = grow(inside, batch)
        else:
            data[key] = str(torch.rand(()).item()) if key == "text" else torch.randn(*batch, 1)
    return data


@given(st.lists(st.tuples(trees, trees), min_size=1, max_size=3), st.data())
def test_random_trees_agree_with_torchrl(members, draw):
    batch = draw.draw(st.sampled_from([(), (2,)]))
    data = [grow(now, batch).set("next", grow(following, batch)) for now, following in members]
    data = data[0] if len(data) == 1 else lazy_stack(data, draw.draw(st.integers(0, len(batch))))
    flags = draw.draw(
        st.sampled_from([f for f in ALL_FLAGS if f["keep_other"] or f["exclude_action"]])
    )
    assert_as_torchrl(data, **flags, **{name: draw.draw(keys) for name in GROUPED})


def test_it_drives_a_real_env_as_torchrl_does():
    env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter())
    data = env.reset()
    for _ in range(3):
        record = env.rand_step(data)
        assert_as_torchrl(record)
        assert (step(record, exclude_action=False) == env.step_mdp(record)).all()
        data = step_mdp(record)
    assert data["step_count"] == 3


def test_gradients_flow_through():
    weight = torch.tensor(2.0, requires_grad=True)
    result = step(TensorDict(memory=weight * 3, next={"obs": weight * 5}))
    (result["memory"] + result["obs"]).backward()
    assert weight.grad == 8


@pytest.mark.parametrize("dim", [0, 1])
def test_an_entry_that_one_agent_alone_has_is_carried_over(dim):
    data = TensorDict(batch_size=[4] if dim else [])
    data["agents"] = team([1, 2], "obs", "action", dim=dim, batch=(4,))
    data["next", "agents"] = team([1, 2], "obs", "reward", dim=dim, batch=(4,))
    lidar = data["next", "agents"].tensordicts[1]["lidar"] = torch.ones(4, 9)
    memory = data["agents"].tensordicts[0]["memory"] = torch.ones(4, 5)
    first, second = step(data, **GROUPED)["agents"].unbind(dim)
    assert (set(first.keys()), set(second.keys())) == ({"obs", "memory"}, {"obs", "lidar"})
    assert first["memory"] is memory
    assert second["lidar"] is lidar
    assert second["obs"] is data["next", "agents"].tensordicts[1]["obs"]


def test_members_with_nothing_left_keep_their_place():
    data = TensorDict(next={"agents": team([1, 2], "reward"), "judges": team([1, 2], "reward")})
    data["next", "agents"][1]["obs"] = torch.ones(1)
    result = step(data, reward_keys=[("agents", "reward"), ("judges", "reward")])
    assert list(result.keys()) == ["agents"]
    assert [list(member.keys()) for member in result["agents"]] == [[], ["obs"]]


def test_members_with_different_batch_sizes():
    data = lazy_stack([transition((2,)), transition((5,))])
    assert_as_torchrl(data)
    nested = TensorDict(teams=data.exclude("next"), next={"teams": data["next"]})
    assert [team.batch_size for team in step(nested)["teams"].tensordicts] == [(2,), (5,)]


LAYOUTS = {
    "dense": lambda data: data,
    "lazy 0": lambda data: lazy_stack(data.unbind(0), 0),
    "lazy 1": lambda data: lazy_stack(data.unbind(1), 1),
    "lazy twice": lambda data: lazy_stack([lazy_stack(row.unbind(0)) for row in data.unbind(0)]),
}


@pytest.mark.parametrize(("before", "after"), list(itertools.product(LAYOUTS, repeat=2)))
def test_the_layout_of_a_group_does_not_change_its_values(before, after):
    old, new = group(["obs", "action", "memory"], (2, 3)), group(["obs", "reward"], (2, 3))
    data = TensorDict(agents=LAYOUTS[before](old), next={"agents": LAYOUTS[after](new)})
    result = step(data, **GROUPED)["agents"]
    assert result.batch_size == (2, 3)
    assert set(result.keys()) == {"obs", "memory"}
    assert torch.equal(result["obs"], new["obs"])
    assert torch.equal(result["memory"], old["memory"])
    only_action = step(data, keep_other=False, exclude_action=False, **GROUPED)["agents"]
    assert set(only_action.keys()) == {"obs", "action"}
    assert torch.equal(only_action["action"], old["action"])


def test_a_dense_root_around_a_lazy_next():
    data = group(["obs", "memory"], (2,), next=team([1, 2], "obs"))
    result = step(data)
    assert result[1]["obs"] is data["next"][1]["obs"]
    assert torch.equal(result["memory"], data["memory"])


def test_an_action_that_is_a_tensordict_is_kept():
    data = group(["obs"], action=group(["move", "say"]), next=group(["obs"]))
    result = step(data, keep_other=False, exclude_action=False)
    assert result["action", "say"] is data["action", "say"]
    assert set(result.keys(True, True)) == {"obs", ("action", "move"), ("action", "say")}


def test_actions_that_differ_between_agents_are_kept():
    data = TensorDict(
        agents=team([1, 2, 3], "obs", "action"), next={"agents": team([1] * 3, "obs")}
    )
    del data["agents"][2]["action"]
    result = step(data, keep_other=False, exclude_action=False, **GROUPED)["agents"]
    assert result[1]["action"] is data["agents"][1]["action"]
    assert list(result[2].keys()) == ["obs"]


@pytest.mark.parametrize("before", ["dense", "lazy 0"])
@pytest.mark.parametrize("after", ["dense", "lazy 0"])
def test_a_group_that_shrinks_takes_its_new_batch_size(before, after):
    old, new = group(["obs", "logits"], (3,)), group(["obs"], (2,))
    data = TensorDict(agents=LAYOUTS[before](old), next={"agents": LAYOUTS[after](new)})
    result = step(data)["agents"]
    assert result.batch_size == (2,)
    assert list(result.keys()) == ["obs"]
    assert torch.equal(result["obs"], new["obs"])


def test_a_group_that_gains_a_batch_dimension_loses_no_entry():
    data = TensorDict(agents={"count": torch.tensor(3)}, next={"agents": group(["obs"], (3,))})
    assert_as_torchrl(data)


def test_a_lazy_group_that_loses_a_batch_dimension_is_refused():
    data = TensorDict(agents=team([1, 2], "memory"), next={"agents": group(["obs"])})
    with pytest.raises(ValueError, match="same number of batch dimensions"):
        step_mdp(data)


def test_the_result_claims_no_device_that_an_entry_is_not_on():
    data = TensorDict(memory=torch.ones(1, device="meta"), next=group(["obs"]).to("cpu"))
    assert step_mdp(data).device is None
    assert step_mdp(data.set("memory", torch.ones(1))).device == torch.device("cpu")


def test_names_are_kept():
    stack = lazy_stack([transition((2,)), transition((2,), 3)], 1)
    stack.names = ["time", "task"]
    assert step(stack).names == ["time", "task"]
    for layout in LAYOUTS.values():
        old = layout(group(["memory"], (2, 3)))
        old.names = ["row", "column"]
        for other in LAYOUTS.values():
            data = TensorDict(agents=old, next={"agents": other(group(["obs"], (2, 3)))})
            assert step(data)["agents"].names == ["row", "column"]


def test_a_group_and_a_tensor_replace_each_other():
    data = TensorDict(a=1, b={"x": 2}, next={"a": {"x": 3}, "b": 4, "next": {"obs": 5}})
    assert step(data).to_dict() == {"a": {"x": 3}, "b": 4, "next": {"obs": 5}}


@pytest.mark.parametrize("spelling", [("action",), (("action",),), ["action", ("action", "move")]])
def test_spellings_of_a_key(spelling):
    data = group([], action=group(["move", "say"]), next=group(["obs"]))
    assert list(step(data, action_keys=spelling).keys()) == ["obs"]


def test_non_tensor_data_gets_containers_of_its_own():
    data = group([], (2,), task="sort", next=group([], (2,), text=NonTensorStack("a", "b")))
    result = step(data)
    assert (result["task"], result["text"]) == ("sort", ["a", "b"])
    result[0] = TensorDict(task="sing", text="z")
    assert (data["task"], data["next", "text"]) == ("sort", ["a", "b"])


def test_tensor_subclasses_move_as_they_are():
    weight, table = torch.nn.Parameter(torch.ones(2)), UnbatchedTensor(torch.ones(7))
    result = step_mdp(TensorDict(weight=weight, next={"table": table}, batch_size=[2]))
    assert result["weight"] is weight
    assert isinstance(result.get("table"), UnbatchedTensor)


class State(TensorClass):
    obs: torch.Tensor
    reward: torch.Tensor | None = None
    memory: torch.Tensor | None = None
    label: str | None = None


class Record(TensorClass):
    obs: torch.Tensor
    action: torch.Tensor
    next: State
    logits: torch.Tensor | None = None


def test_nested_tensorclasses():
    old = State(obs=torch.zeros(2), memory=torch.ones(3), label="old")
    new = State(obs=torch.ones(2), reward=torch.ones(1), label="new")
    data = TensorDict(state=old, next={"state": new})
    result = step(data, reward_keys=("state", "reward"))["state"]
    assert type(result) is State
    assert (result.reward, result.label) == (None, "new")
    assert result.obs is new.obs
    assert result.memory is old.memory


def test_a_tensorclass_at_the_root():
    new = State(obs=torch.ones(2), reward=torch.ones(1), label="new")
    record = Record(obs=torch.zeros(2), action=torch.ones(1), next=new)
    result = step(record)
    assert (type(result), result.reward, result.label) == (State, None, "new")
    assert result.obs is new.obs
    stacked = step_mdp(lazy_stack([record, record.clone()]))
    assert torch.equal(stacked.get("obs"), torch.ones(2, 2))
    record.logits = torch.ones(4)
    result = step(record)
    assert type(result) is TensorDict  # State has no field for the logits
    assert set(result.keys()) == {"obs", "logits", "label"}


def test_post_init_does_not_run_again():
    class Scaled(TensorClass):
        obs: torch.Tensor

        def __post_init__(self):
            self.obs = self.obs / 2

    assert step(TensorDict(next={"state": Scaled(obs=torch.ones(()))}))["state"].obs == 0.5


def test_other_kinds_of_tensordict(tmp_path):
    class Mine(TensorDict):
        pass

    class Typed(TypedTensorDict):
        obs: torch.Tensor

    data = transition((2,))
    expected = outline(step_mdp(data))
    assert outline(step_mdp(data.clone().lock_())) == expected
    assert outline(step_mdp(Mine(dict(data.items()), [2]))) == expected
    assert (step_mdp(data.memmap(tmp_path)) == step_mdp(data)).all()
    assert (step_mdp(data._get_sub_tensordict(1)) == step_mdp(data)[1]).all()
    for kind in (Mine, Typed):
        data["next", "state"] = kind(obs=torch.ones(2), batch_size=[2])
        state = step_mdp(data)["state"]
        assert type(state) is kind
        assert state is not data["next", "state"]
        assert state["obs"] is data["next", "state", "obs"]


def test_the_result_of_a_locked_input_can_be_written_to():
    result = step(transition().set("task", "sort").lock_())
    result["agents", "action"] = torch.ones(3)
    result["task"] = "sing"
    assert result["task"] == "sing"


@pytest.mark.parametrize("layout", ["dense", "lazy 0"])
def test_inside_torch_vmap(layout):
    data = transition((2,))
    assert (torch.vmap(step_mdp)(LAYOUTS[layout](data)) == step_mdp(data)).all()


@pytest.mark.parametrize("lazy", [False, True])
def test_next_tensordict(lazy):
    def make():
        return lazy_stack([transition(), transition((), 3)], 0) if lazy else transition((2,))

    data, destination = make(), make().exclude("next", "done")
    expected = torchrl_step_mdp(data, destination.clone())
    assert step(data, next_tensordict=destination) is destination
    assert outline(destination) == outline(expected)


def test_next_tensordict_receives_what_one_agent_alone_has():
    data = TensorDict(next={"agents": team([1, 2], "obs")})
    lidar = data["next", "agents"][1]["lidar"] = torch.ones(9)
    for destination in (TensorDict(), TensorDict(agents=team([1, 2], "obs"))):
        assert step(data, next_tensordict=destination)["agents"][1]["lidar"] is lidar


def test_a_missing_next_is_named():
    with pytest.raises(KeyError, match=r"'next' entry.*'obs'"):
        step_mdp(group(["obs"]))
    with pytest.raises(KeyError, match="'next'"):
        step_mdp(lazy_stack([transition(), group(["obs"])]))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"tensordict": {"next": {}}}, TypeError, "not dict"),
        ({"tensordict": TensorDict(next=torch.ones(1))}, TypeError, "'next' entry must be"),
        ({"reward_keys": 3}, TypeError, "reward_keys takes"),
        ({"action_keys": [["a", "b"]]}, TypeError, "action_keys takes"),
        ({"action_keys": ()}, TypeError, "action_keys takes"),
        ({"next_tensordict": {}}, TypeError, "next_tensordict must be"),
        ({"next_tensordict": TensorDict(batch_size=[5])}, ValueError, r"batch size \[5\]"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        step_mdp(**{"tensordict": transition((2,)), **arguments})


def test_results_survive_pickling_and_deepcopy():
    stack = lazy_stack([transition().set("task", "sort"), transition((), 3)])
    result = pickle.loads(pickle.dumps(step_mdp))(stack)
    assert outline(pickle.loads(pickle.dumps(result))) == outline(result)
    assert outline(copy.deepcopy(result)) == outline(result)


def test_it_compiles_without_a_graph_break():
    def advance(data):
        result = step_mdp(data, **GROUPED)
        return result.set("obs", result["obs"] + 1)

    data = transition((2,))
    compiled = torch.compile(advance, backend="aot_eager", fullgraph=True)
    assert outline(compiled(data)) == outline(advance(data))


def test_a_lazy_stack_gives_the_same_result_compiled():
    data = TensorDict(agents=team([1, 2], "obs", "action"), next={"agents": team([1, 2], "obs")})
    compiled = torch.compile(step_mdp, backend="eager", fullgraph=True)
    assert outline(compiled(data, **GROUPED)) == outline(step_mdp(data, **GROUPED))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda():
    assert_as_torchrl(transition((2,)).to("cuda"), **GROUPED)


def calls(data):
    with cProfile.Profile() as profile:
        step_mdp(data, **GROUPED)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lazy_stack([group(["obs"], next=group([f"obs{i}"])) for i in range(n)]),
        lambda n: TensorDict(agents=team(range(n), "obs"), next={"agents": team(range(n), "obs")}),
        lambda n: TensorDict(next=group([f"obs{i}" for i in range(n)])),
    ],
    ids=["members", "nested members", "keys"],
)
def test_work_grows_in_proportion(make):
    assert calls(make(1000)) <= 10 * calls(make(100))


def test_a_step_keeps_nothing_alive():
    data = transition()
    spent = [weakref.ref(x) for x in (data, data["next"], data["action"], data["obs"])]
    gc.disable()
    try:
        data = step_mdp(data)
        assert [reference() for reference in spent] == [None] * 4
    finally:
        gc.enable()
