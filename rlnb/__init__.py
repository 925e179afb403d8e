"""Fast, readable versions of the techniques that TorchRL training loops spend their time in."""

from rlnb import _moved  # noqa: F401  (it lets older pickles open)
from rlnb.advantages import GAE
from rlnb.batching import loop_map, vmap
from rlnb.experiments import EpisodeReturns, Results, evaluate, experiment, stack
from rlnb.explaining import explain
from rlnb.lab import Candidate, Comparison, Sweep, compare, explore, sweep
from rlnb.lab.profiler import profile
from rlnb.losses import (
    CQLLoss,
    CrossQLoss,
    DiscreteIQLLoss,
    DiscreteSACLoss,
    DQNLoss,
    FQLLoss,
    IQLLoss,
    REDQLoss,
    SACLoss,
    TD3BCLoss,
    TD3Loss,
    TQCLoss,
    TransitiveQLoss,
    make_non_functional,
    non_functional,
)
from rlnb.mdp import step_mdp
from rlnb.recording import capture, eager
from rlnb.replay import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rlnb.rollouts import Collector, collect, rollout
from rlnb.specs import rand, sampler, to_categorical, to_numpy, to_one_hot
from rlnb.subsequence import select_subsequence, subsequence_graph
from rlnb.targets import HardUpdate, SoftUpdate
from rlnb.trainers import capture_trainer

__all__ = [
    "GAE",
    "CQLLoss",
    "Candidate",
    "Collector",
    "Comparison",
    "CrossQLoss",
    "DQNLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "EpisodeReturns",
    "FQLLoss",
    "HardUpdate",
    "IQLLoss",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "REDQLoss",
    "ReplayBuffer",
    "Results",
    "SACLoss",
    "SliceSampler",
    "SoftUpdate",
    "Sweep",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TransitiveQLoss",
    "capture",
    "capture_trainer",
    "collect",
    "compare",
    "eager",
    "evaluate",
    "experiment",
    "explain",
    "explore",
    "loop_map",
    "make_non_functional",
    "non_functional",
    "profile",
    "rand",
    "rollout",
    "sampler",
    "select_subsequence",
    "stack",
    "step_mdp",
    "subsequence_graph",
    "sweep",
    "to_categorical",
    "to_numpy",
    "to_one_hot",
    "vmap",
]
