"""Networks, batches and a step-by-step reference that the tests of recurrence share."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

FEATURES, HIDDEN, ACTIONS = 3, 5, 2


def rnn(kind="lstm", name="memory", source="embedding", size=HIDDEN, **options):
    states = [f"{name}_h", f"{name}_c"] if kind == "lstm" else [f"{name}_h"]
    return (LSTMModule if kind == "lstm" else GRUModule)(
        input_size=size,
        hidden_size=HIDDEN,
        in_keys=[source, *states],
        out_keys=[name, *[("next", key) for key in states]],
        **options,
    )


def linear(source, target, sizes=(HIDDEN, HIDDEN)):
    return TensorDictModule(nn.Linear(*sizes), [source], [target])


def network(kind="lstm", out_key="value", outputs=1, name="memory", **options):
    return TensorDictSequential(
        linear("observation", "embedding", (FEATURES, HIDDEN)),
        rnn(kind, name, **options),
        linear(name, out_key, (HIDDEN, outputs)),
    )


def marks(*rows):
    """`is_init` from strings such as "x..x." in which x starts an episode."""
    return torch.tensor([[mark == "x" for mark in row] for row in rows]).unsqueeze(-1)


def batch_of(is_init, action=None):
    """Transitions that go on from each other, except where an episode starts."""
    shape = is_init.shape[:-1]
    following = torch.randn(*shape, FEATURES)
    observation = torch.where(is_init, torch.randn(*shape, FEATURES), following.roll(1, -2))
    never = torch.zeros_like(is_init)
    done = is_init.roll(-1, -2)
    return TensorDict(
        observation=observation,
        is_init=is_init,
        action=torch.randint(ACTIONS, shape) if action is None else action,
        next={
            "observation": following,
            "is_init": never,
            "reward": torch.randn(*shape, 1),
            "done": done,
            "terminated": never.clone(),
        },
        batch_size=shape,
    )


def step_by_step(net, batch, key):
    """`key` at the root and under "next", from acting in each episode as a policy does."""
    flat = batch.reshape(-1)
    states = [k[1] for k in net.out_keys if isinstance(k, tuple) and k[0] == "next"]

    def act(step, memory):
        step = step.select("observation").update(memory).set("is_init", torch.tensor([False]))
        with set_recurrent_mode(False):
            step = net(step)
        return step[key], step["next"].select(*states)

    now, following, memory = [], [], {}
    for number, step in enumerate(flat.unbind(0)):
        if number % batch.shape[-1] == 0 or step["is_init"]:
            memory = step.select(*states, strict=False)
        value, memory = act(step, memory)
        now.append(value)
        following.append(act(step["next"], memory)[0])
    return [torch.stack(values).unflatten(0, batch.shape) for values in (now, following)]
