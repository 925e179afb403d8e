"""Workloads, benchmarks and exercises for the lesson on non-functional losses."""

from functools import partial
from typing import Any

from rlnb.lab import Benchmark
from rlnb.lessons.losses._ensembles import lstm_ensemble
from rlnb.lessons.losses._exercises import (
    actor_loss_exercise,
    layer_norm_exercise,
    loop_ensemble_exercise,
    speed_exercise,
)
from rlnb.lessons.losses._networks import (
    ACTIONS,
    FEATURES,
    dqn_network,
    recurrent_networks,
    sac_networks,
    sequences,
    td3_networks,
    transitions,
)
from rlnb.lessons.losses._plain import dqn as plain_dqn
from rlnb.lessons.losses._plain import sac as plain_sac
from rlnb.lessons.losses._workloads import (
    dqn,
    recurrent_sac,
    recurrent_sac_bytes,
    sac,
    same_actor_loss,
    td3,
)
from rlnb.losses import _formulas
from rlnb.losses._discrete_sac import DiscreteSACUpdate
from rlnb.networks import _running

__all__ = [
    "ACTIONS",
    "BENCHMARKS",
    "ENSEMBLE_CALLS",
    "EXERCISES",
    "FEATURES",
    "FORMULAS",
    "SHARED_PASS",
    "actor_loss_exercise",
    "dqn",
    "dqn_network",
    "layer_norm_exercise",
    "loop_ensemble_exercise",
    "lstm_ensemble",
    "plain_dqn",
    "plain_sac",
    "recurrent_networks",
    "recurrent_sac",
    "recurrent_sac_bytes",
    "sac",
    "sac_networks",
    "same_actor_loss",
    "sequences",
    "speed_exercise",
    "td3",
    "td3_networks",
    "transitions",
]

# The parts of rlnb that the lesson shows.
ENSEMBLE_CALLS = (_running,)
FORMULAS = _formulas
SHARED_PASS = DiscreteSACUpdate.fixed_q

_VMAP, _LOOP = "torchrl vmap", "torchrl loop"
_LSTM = "DiscreteSAC, LSTM 64, 16×64 steps"


def _row(
    name: str, title: str, make: Any, target: float | None = None, **options: Any
) -> Benchmark:
    if options.get("device") == "cuda":
        make = partial(make, device="cuda")
    return Benchmark(f"losses/{name}", title, make, target, seconds=4.0, **options)


_with_resets = partial(recurrent_sac, resets=0.02)

BENCHMARKS = [
    _row("lstm-64-vmap", f"{_LSTM}, against the Python LSTM", recurrent_sac, 4, baseline=_VMAP),
    _row("lstm-64", f"{_LSTM}, against the fused LSTM", recurrent_sac, 1.7, baseline=_LOOP),
    _row("lstm-64-resets", f"{_LSTM}, 2% end an episode", _with_resets, 2, baseline=_LOOP),
    _row(
        "lstm-32",
        "DiscreteSAC, LSTM 32, 32×10 steps",
        partial(recurrent_sac, width=32, batch=32, steps=10),
        2,
        baseline=_LOOP,
    ),
    _row("sac-64", "SAC, MLP 64×2, batch 64", sac, 2),
    _row("sac-256", "SAC, MLP 256×2, batch 256", partial(sac, width=256, batch=256), 1.2),
    _row("dqn-64", "DQN, MLP 64×2, batch 64", dqn, 1.7),
    _row("td3-64", "TD3, MLP 64×2, batch 64", td3),
    _row("sac-1024", "SAC, MLP 1024×2, batch 256", partial(sac, width=1024, batch=256)),
    _row(
        "lstm-64-unstored",
        f"{_LSTM}, 2% end an episode, no stored states",
        partial(_with_resets, stored=False),
        check=same_actor_loss,
    ),
    _row(
        "gru-64-resets",
        "DiscreteSAC, GRU 64, 16×64 steps, 2% end an episode",
        partial(_with_resets, cell="GRU"),
    ),
    _row(
        "gru-32-critics-20",
        "DiscreteSAC, 20 critics, GRU 32, 16×16 steps",
        partial(recurrent_sac, width=32, steps=16, critics=20, cell="GRU"),
    ),
    _row("critics-20-mlp", "SAC, 20 critics, MLP 64×2, batch 64", partial(sac, critics=20)),
    *(
        _row(
            f"critics-{critics}-custom",
            f"SAC, ensemble of {critics}, a custom critic class, batch 64",
            partial(sac, critics=critics, critic="custom class"),
        )
        for critics in (1, 2, 5, 10, 20)
    ),
    _row("cuda-lstm-vmap", f"{_LSTM}, cuDNN", recurrent_sac, baseline=_VMAP, device="cuda"),
    _row(
        "cuda-lstm", f"{_LSTM}, cuDNN on both sides", recurrent_sac, baseline=_LOOP, device="cuda"
    ),
    _row("cuda-lstm-resets", f"{_LSTM}, 2% end an episode, cuDNN", _with_resets, device="cuda"),
    _row(
        "cuda-gru",
        "DiscreteSAC, GRU 64, 16×64 steps, cuDNN",
        partial(recurrent_sac, cell="GRU"),
        device="cuda",
    ),
    _row("cuda-sac-256", "SAC, MLP 256×2, batch 256, CUDA", partial(sac, 256, 256), device="cuda"),
    _row("cuda-dqn-64", "DQN, MLP 64×2, batch 64, CUDA", dqn, device="cuda"),
]

EXERCISES = [layer_norm_exercise, loop_ensemble_exercise, actor_loss_exercise, speed_exercise]
