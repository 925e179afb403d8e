import torch
from tensordict import TensorDict, is_tensor_collection
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import ActorValueOperator, ProbabilisticActor, TanhNormal, ValueOperator


class Mix(nn.Module):
    """Each output depends on every input, on their order and on the module's own salt."""

    def __init__(self, salt, outputs):
        super().__init__()
        self.salt, self.outputs = salt, outputs

    def forward(self, *inputs):
        total = torch.tensor(self.salt)
        for value in inputs:
            if is_tensor_collection(value):
                value = sum(value.values(True, True))
            total = (total * 31 + value) % 1_000_003
        return tuple(total + 7 * i for i in range(self.outputs))


def key(text):
    return tuple(text.split(".")) if "." in text else text


def keys(text):
    return None if text is None else [key(word) for word in text.split()]


def mix(arrow, salt=None, **options):
    """`mix("h p.loc > y")` reads "h" and ("p", "loc"), and writes "y"."""
    reads, writes = map(keys, arrow.split(">"))
    salt = sum(map(ord, arrow)) if salt is None else salt
    return TensorDictModule(Mix(salt, len(writes)), reads, writes, **options)


def mixes(arrows):
    return [mix(arrow, salt) for salt, arrow in enumerate(arrows.split(","), 1)]


def data(names):
    return TensorDict({name: torch.tensor(100 + i) for i, name in enumerate(keys(names))})


def gaussian_actor(reads="observation"):
    network = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, [reads], ["loc", "scale"]),
        ["loc", "scale"],
        spec=Bounded(-1, 1, (2,)),
        distribution_class=TanhNormal,
        return_log_prob=True,
        default_interaction_type="random",
    )


def actor_critic():
    trunk = TensorDictModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    return ActorValueOperator(
        trunk, gaussian_actor("hidden"), ValueOperator(nn.Linear(3, 1), ["hidden"])
    )


def observations():
    return TensorDict(observation=torch.randn(5, 3), batch_size=[5])


def seeded(call, *arguments):
    torch.manual_seed(1)
    return call(*arguments)


def assert_same(actual, expected):
    assert set(actual.keys(True, True)) == set(expected.keys(True, True))
    assert actual.batch_size == expected.batch_size
    for name in expected.keys(True, True):
        torch.testing.assert_close(actual.get(name), expected.get(name), rtol=0, atol=0)
