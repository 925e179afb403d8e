"""Writing to a replay buffer, and sampling from it."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from tensordict import TensorDict
from torchrl import data as torchrl
from torchrl.data.replay_buffers import samplers

from rlnb import replay
from rlnb.lab import Candidate

Device = torch.device | str
Contenders = dict[str, Any]
LIBRARIES = {"torchrl": torchrl, "rlnb": replay}
EPISODE = 100  # steps


def transitions(rows: int, width: int = 8, device: Device = "cpu") -> TensorDict:
    """What a collector gives: eight entries, in episodes of 100 steps."""
    random = torch.Generator().manual_seed(rows)
    states = torch.rand(rows + 1, width, generator=random)
    observation, following = states[:-1].clone(), states[1:].clone()
    action, reward = torch.rand(rows, 3, generator=random).split([2, 1], dim=1)
    step = torch.arange(rows)
    done = (step % EPISODE == EPISODE - 1)[:, None]
    flags = {"done": done, "truncated": done.clone(), "terminated": torch.zeros_like(done)}
    data = {
        "observation": observation,
        "action": action.clone(),
        "collector": {"traj_ids": step // EPISODE},
        "next": {"observation": following, "reward": reward.clone(), **flags},
    }
    return TensorDict(data, [rows]).to(device)


def filled(library: Any, data: TensorDict, **options: Any) -> Any:
    """A full buffer of TorchRL's or of rlnb's, for samples of 256."""
    storage = torchrl.LazyTensorStorage(len(data), device=data.device)
    buffer = library.TensorDictReplayBuffer(storage=storage, **{"batch_size": 256} | options)
    buffer.extend(data)
    return buffer


def sampling(
    rows: int = 100_000,
    width: int = 8,
    batch_size: int = 256,
    device: Device = "cpu",
) -> Contenders:
    """One uniform sample. The floor gathers each column, and builds no TensorDict."""
    data = transitions(rows, width, device)
    buffers = {
        name: filled(library, data, batch_size=batch_size) for name, library in LIBRARIES.items()
    }
    columns = list(data.values(include_nested=True, leaves_only=True))

    def floor() -> list[torch.Tensor]:
        index = torch.randint(rows, (batch_size,), device=device)
        return [column.index_select(0, index) for column in columns]

    contenders = {name: buffer.sample for name, buffer in buffers.items()}
    return {**contenders, "floor": Candidate(floor, check=False)}


def extending(rows: int = 100_000, count: int = 4, device: Device = "cpu") -> Contenders:
    """One `extend`. The floor copies into each column, and keeps no books."""
    data, new = transitions(rows, device=device), transitions(count, device=device)
    pairs = [(data[key], value) for key, value in new.items(True, True)]

    def contender(buffer: Any) -> Candidate:
        return Candidate(lambda: buffer.extend(new), result=lambda index: buffer[index])

    def floor() -> None:
        for column, value in pairs:
            column[:count] = value

    contenders = {name: contender(filled(library, data)) for name, library in LIBRARIES.items()}
    return {**contenders, "floor": Candidate(floor, check=False)}


def _extend_and_slice(buffer: Any, device: Device = "cpu") -> Callable[[], TensorDict]:
    """Each call writes the next four steps of an episode, and samples 32 slices of 8."""
    stream = cycle(transitions(2 * EPISODE, device=device).split(4))

    def call() -> TensorDict:
        buffer.extend(next(stream))
        return buffer.sample()

    return call


def slicing(rows: int = 100_000, device: Device = "cpu") -> Contenders:
    data = transitions(rows, device=device)
    return {
        name: _extend_and_slice(
            filled(library, data, sampler=library.SliceSampler(slice_len=8)), device
        )
        for name, library in LIBRARIES.items()
    }


def prioritizing(rows: int = 1_000_000, device: Device = "cpu") -> Contenders:
    """A sample and an update of its priorities, beside a uniform sample of TorchRL's."""
    data, errors = transitions(rows, device=device), torch.rand(256, 1, device=device)

    def contender(library: Any) -> Candidate:
        buffer = filled(library, data, sampler=library.PrioritizedSampler(rows, 0.6, 0.4))
        buffer.update_priority(torch.arange(rows), torch.rand(rows))

        def call() -> None:
            buffer.update_tensordict_priority(buffer.sample().set("td_error", errors))

        return Candidate(call, check=False)

    contenders = {
        "torchrl uniform": Candidate(filled(torchrl, data).sample, check=False),
        "rlnb": contender(replay),
    }
    if samplers.SumSegmentTreeFp32 is not None:  # TorchRL's extension loads on few torch versions
        contenders["torchrl prioritized"] = contender(torchrl)
    return contenders
