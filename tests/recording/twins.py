"""Run a script with a function as it is and with it captured, and compare every bit."""

import copy
import random
import warnings
from types import SimpleNamespace

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

import rlnb
from rlnb.recording import CaptureWarning


def snapshot(value):
    if isinstance(value, torch.Tensor):
        contents = value.detach().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()
        return value.dtype, value.shape, contents
    if isinstance(value, TensorDictBase):
        return value.batch_size, value.names, snapshot(dict(value.items()))
    if isinstance(value, nn.Module):
        return snapshot(
            [[*value.parameters(), *value.buffers()], [p.grad for p in value.parameters()]]
        )
    if isinstance(value, torch.optim.Optimizer):
        return snapshot(value.state_dict())
    if isinstance(value, dict):
        return [(key, snapshot(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [snapshot(item) for item in value]
    return copy.deepcopy(value)


def twins(script):
    """`script(wrap)` yields what is to be compared. Returns what happened to the captured one."""
    seen, wrapped = [], []

    def capture(function):
        wrapped.append(rlnb.capture(function))
        return wrapped[-1]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CaptureWarning)
        for wrap in (lambda function: function, capture):
            torch.manual_seed(0), np.random.seed(0), random.seed(0)
            seen.append([snapshot([each, torch.get_rng_state()[:64]]) for each in script(wrap)])
            seen[-1].append(snapshot([torch.rand(2), np.random.rand(), random.random()]))
    assert len(seen[0]) > 1, "the script yielded nothing"
    for number, (expected, actual) in enumerate(zip(*seen, strict=True)):
        assert actual == expected, f"they part at yield {number}"
    return SimpleNamespace(
        replayed=wrapped[0].counts["replayed"],
        recorded=wrapped[0].counts["recorded"],
        explanation=rlnb.explain(wrapped[0]),
        warnings=[each for each in caught if each.category is CaptureWarning],
    )


def network(*middle):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), *middle, nn.Linear(4, 1))


def batch_of(size=5):
    return TensorDict(x=torch.randn(size, 3), y=torch.randn(size, 1), batch_size=[size])


def error_of(net, batch):
    return (net(batch["x"]) - batch["y"]).square().mean()


def trainer(net, optimizer):
    def update(batch):
        optimizer.zero_grad()
        error = error_of(net, batch)
        error.backward()
        optimizer.step()
        return error.detach()

    return update
