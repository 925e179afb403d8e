"""The naive map, and the workloads that race it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule
from torchrl.modules import MLP

from rlnb._internals.batching import hide_dim, open_level, restore_dim
from rlnb.batching import loop_map, vmap
from rlnb.lab import Benchmark, Candidate

Device = torch.device | str


def naive_map(func: Callable[..., Any], data: TensorDict) -> Any:
    return torch.stack([func(row) for row in data.unbind(0)])


def _candidates(func: Callable[..., Any], data: Any) -> dict[str, Any]:
    theirs, ours = torch.vmap(func), vmap(func)  # tensordict teaches torch.vmap its containers
    return {
        "naive": lambda: naive_map(func, data),
        "torchrl": lambda: theirs(data),
        "rlnb": lambda: ours(data),
    }


def _rows(leaves: int, rows: int = 8, device: Device = "cpu") -> TensorDict:
    return TensorDict({f"x{i}": torch.randn(rows, 4, device=device) for i in range(leaves)}, [rows])


def identity_candidates(
    leaves: int = 4, device: Device = "cpu", locked: bool = False
) -> dict[str, Any]:
    """Maps of a function that does nothing. The floor is functorch's part, with no container."""
    data = _rows(leaves, device=device)
    tensors, size = dict(data.items()), len(data)

    def primitives() -> dict[str, torch.Tensor]:
        with open_level(size, "error") as level:
            return {
                key: restore_dim(hide_dim(tensor, 0, level), 0, level, size)
                for key, tensor in tensors.items()
            }

    contenders = _candidates(lambda row: row, data.lock_() if locked else data)
    return {**contenders, "floor": Candidate(primitives, check=False)}


def ensemble_candidates(
    members: int = 8, width: int = 32, batch: int = 32, device: Device = "cpu"
) -> dict[str, Any]:
    """Critics with one hidden layer, on one batch. The floor is the same algebra, hand-batched."""
    hidden = torch.randn(members, width, width, device=device) / width**0.5
    output = torch.randn(members, width, 1, device=device) / width**0.5
    obs = torch.randn(batch, width, device=device)

    def critic(weights: TensorDict) -> torch.Tensor:
        return torch.relu(obs @ weights["hidden"]) @ weights["output"]

    weights = TensorDict(hidden=hidden, output=output, batch_size=[members])
    return {
        **_candidates(critic, weights),
        "floor": lambda: torch.bmm(torch.bmm(obs.expand(members, -1, -1), hidden).relu(), output),
    }


def memory(members: int, width: int, batch: int) -> int:
    """Bytes for the weights of ``ensemble_candidates``, made twice, and for its activations."""
    return 4 * members * width * (2 * width + 4 * batch)


def _module_ensemble() -> dict[str, Any]:
    critics = [TensorDictModule(MLP(8, 1, num_cells=[64, 64]), ["obs"], ["q"]) for _ in range(4)]
    data = TensorDict(obs=torch.randn(64, 8), batch_size=[64])

    def critic(parameters: TensorDict) -> TensorDict:
        with parameters.to_module(critics[0], preserve_module_state=False):
            return critics[0](data.copy())

    return _candidates(critic, TensorDict.from_modules(*critics).lock_())


def _one_key_of_a_lazy_stack() -> dict[str, Any]:
    return _candidates(lambda row: row["x0"].sum(), lazy_stack(_rows(32).unbind(0)))


def _loop() -> dict[str, Any]:
    data, ours = _rows(4), loop_map(lambda row: row)
    return {"naive": lambda: naive_map(lambda row: row, data), "rlnb": lambda: ours(data)}


BENCHMARKS = [
    Benchmark("vmap/identity-4", "vmap of the identity, 4 leaves", identity_candidates, target=2),
    Benchmark(
        "vmap/identity-64", "vmap of the identity, 64 leaves", partial(identity_candidates, 64)
    ),
    Benchmark(
        "vmap/locked-64",
        "vmap of the identity, 64 leaves, locked",
        partial(identity_candidates, 64, locked=True),
    ),
    Benchmark(
        "vmap/tensor", "vmap of sin, one tensor", lambda: _candidates(torch.sin, torch.ones(8))
    ),
    Benchmark("vmap/ensemble-32", "vmap over 8 critics of width 32", ensemble_candidates),
    Benchmark(
        "vmap/ensemble-512",
        "vmap over 8 critics of width 512",
        partial(ensemble_candidates, 8, 512),
    ),
    Benchmark("vmap/modules", "vmap over 4 MLP 64×2 modules, by to_module", _module_ensemble),
    Benchmark(
        "vmap/lazy-one-key", "vmap reading 1 of a lazy stack's 32 keys", _one_key_of_a_lazy_stack
    ),
    Benchmark("vmap/loop", "loop_map of the identity, against unbind and stack", _loop),
]
