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
    observation[..., 0, :].normal_()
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


def with_true_histories(networks, batch):
    """Make each RNN a feed-forward function that replays its episode, one cell call a step.

    It tells the step from the observation, so those of `batch` must all differ. TorchRL's own loss
    then gives the right answer, however it selects, repeats or reorders the steps.
    """
    flat, histories = batch.reshape(-1), []
    for number, step in enumerate(flat.unbind(0)):
        if number % batch.shape[-1] == 0 or step["is_init"]:
            histories.append(step["observation"][None])
        histories.append(torch.cat([histories[-1], step["next", "observation"][None]]))
    latest = torch.stack([history[-1] for history in histories])
    lengths = torch.tensor([len(history) for history in histories])
    padded = nn.utils.rnn.pad_sequence(histories)

    def forward(module, tensordict):
        is_lstm = isinstance(module, LSTMModule)
        core = module.lstm if is_lstm else module.gru
        weights = core.weight_ih_l0, core.weight_hh_l0, core.bias_ih_l0, core.bias_hh_l0
        h = c = torch.zeros(len(histories), core.hidden_size)
        outputs = []
        for x in padded:
            h, c = (lstm_cell if is_lstm else gru_cell)(x, h, c, *weights)
            outputs.append(h)
        final = torch.stack(outputs)[lengths - 1, torch.arange(len(histories))]
        which = (tensordict["observation"].unsqueeze(-2) == latest).all(-1)
        return tensordict.set(module.out_keys[0], which.float() @ final)

    for module in nn.ModuleList(networks).modules():
        if isinstance(module, LSTMModule | GRUModule):
            module.__class__ = type("Replaying", (type(module),), {"forward": forward})
    states = {key for net in networks for key in net.in_keys if key[-2:] in ("_h", "_c")}
    for net in networks:  # some losses insist on every declared input
        net.in_keys = [key for key in net.in_keys if key not in {*states, "is_init"}]


def lstm_cell(x, h, c, w_ih, w_hh, b_ih, b_hh):
    i, f, g, o = (x @ w_ih.T + b_ih + h @ w_hh.T + b_hh).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru_cell(x, h, unused, w_ih, w_hh, b_ih, b_hh):
    (xr, xz, xn), (hr, hz, hn) = (x @ w_ih.T + b_ih).chunk(3, -1), (h @ w_hh.T + b_hh).chunk(3, -1)
    z = (xz + hz).sigmoid()
    return (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh() + z * h, unused
