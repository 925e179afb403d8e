"""The buffers of lesson 11, and the contenders of each race."""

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
    observation, following = torch.rand(2, rows, width, generator=random)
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


def filled(library: Any, data: TensorDict, storage: Any = None, **options: Any) -> Any:
    """A full buffer of TorchRL's or of rlnb's, for samples of 256."""
    storage = (storage or torchrl.LazyTensorStorage)(len(data), device=data.device)
    buffer = library.TensorDictReplayBuffer(storage=storage, **{"batch_size": 256} | options)
    buffer.extend(data)
    return buffer


def memory(rows: int, width: int = 8, batch_size: int = 256) -> int:
    """Bytes for the data, the contenders' buffers and their batches."""
    return (8 * width + 40) * (5 * rows + 12 * batch_size)


class ListBuffer:
    """The buffer that most people write first: a list of steps, stacked for each batch."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.steps = capacity, list[TensorDict]()

    def extend(self, data: TensorDict) -> None:
        self.steps = [*self.steps, *data.unbind(0)][-self.capacity :]

    def sample(self, batch_size: int) -> TensorDict:
        rows = torch.randint(len(self.steps), (batch_size,))
        return torch.stack([self.steps[row] for row in rows.tolist()])


def sampling(
    rows: int = 100_000,
    width: int = 8,
    batch_size: int = 256,
    device: Device = "cpu",
    **options: Any,
) -> Contenders:
    """One uniform sample. The floor gathers each column, and builds no TensorDict."""
    data = transitions(rows, width, device)
    buffers = {
        name: filled(library, data, batch_size=batch_size, **options)
        for name, library in LIBRARIES.items()
    }
    columns = list(data.values(include_nested=True, leaves_only=True))

    def floor() -> list[torch.Tensor]:
        index = torch.randint(rows, (batch_size,), device=device)
        return [column.index_select(0, index) for column in columns]

    contenders = {name: buffer.sample for name, buffer in buffers.items()}
    return {**contenders, "floor": Candidate(floor, check=False)}


def with_a_list(rows: int = 5_000) -> Contenders:
    """`sampling`, with the naive buffer too."""
    naive = ListBuffer(rows)
    naive.extend(transitions(rows))
    return {"naive": Candidate(lambda: naive.sample(256), check=False), **sampling(rows)}


def prefetching(rows: int = 100_000) -> Contenders:
    """Samples with prefetch=3, as TorchRL's scripts ask for them. Its threads draw in any order."""
    contenders = sampling(rows, prefetch=3)
    return {name: Candidate(contenders[name], check=False) for name in LIBRARIES}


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


def epoch(rows: int = 2_048, device: Device = "cpu") -> Contenders:
    """What PPO does in each epoch: write the batch, and go through it in minibatches of 64."""
    data = transitions(rows, device=device)

    def contender(library: Any) -> Callable[[], Any]:
        buffer = filled(library, data, sampler=torchrl.SamplerWithoutReplacement(), batch_size=64)
        return lambda: (buffer.extend(data), list(buffer))

    return {name: contender(library) for name, library in LIBRARIES.items()}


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


def slicing_at_two_sizes(small: int, large: int, prioritized: bool = False) -> Contenders:
    """rlnb against itself: what does a sample cost in a much larger buffer?"""

    def contender(rows: int) -> Candidate:
        sampler = _slice_sampler(replay, rows) if prioritized else replay.SliceSampler(slice_len=8)
        call = _extend_and_slice(filled(replay, transitions(rows), sampler=sampler))
        return Candidate(call, check=False)

    return {"small buffer": contender(small), "rlnb": contender(large)}


def _slice_sampler(library: Any, rows: int) -> Any:
    return library.PrioritizedSliceSampler(rows, alpha=0.6, beta=0.4, slice_len=8)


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


def in_lanes(envs: int = 8, device: Device = "cpu") -> Contenders:
    """A storage of two dimensions, whose rows TorchRL's code moves after rlnb's checks."""
    data = transitions(envs * 2_000, device=device).reshape(envs, -1)
    new = data[:, :4].clone()

    def contender(library: Any) -> Callable[[], Any]:
        storage = torchrl.LazyTensorStorage(data.numel(), ndim=2, device=device)
        buffer = library.TensorDictReplayBuffer(storage=storage, batch_size=256)
        buffer.extend(data)
        return lambda: (buffer.extend(new), buffer.sample())

    return {name: contender(library) for name, library in LIBRARIES.items()}


def numbered(first: int, stop: int, episode_length: int = 100) -> TensorDict:
    """The steps from `first` to `stop`, each of which says when it happened."""
    time = torch.arange(first, stop)
    return TensorDict(time=time, episode=time // episode_length, batch_size=len(time))
