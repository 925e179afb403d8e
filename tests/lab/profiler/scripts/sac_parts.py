"""What `sac.py` is made of. This file does not import rlnb."""

from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn, optim
from torchrl import collectors, data, objectives
from torchrl.envs import GymEnv, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator


def make_actor(**options):
    network = nn.Sequential(MLP(3, 2, num_cells=[16]), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        **options,
    )


def make_collector(actor):
    env = TransformedEnv(SerialEnv(2, lambda: GymEnv("Pendulum-v1")), StepCounter(10))
    env.set_seed(0)
    collector = collectors.Collector(
        env,
        actor,
        frames_per_batch=8,
        total_frames=64,
    )
    collector.set_seed(0)
    return collector


def make_buffer():
    return data.ReplayBuffer(storage=data.LazyTensorStorage(50), batch_size=16)


def make_loss(actor):
    critic = ValueOperator(MLP(4, 1, num_cells=[16]), in_keys=["observation", "action"])
    loss = objectives.SACLoss(actor, critic, target_entropy=-1.0)
    return loss, objectives.SoftUpdate(loss, eps=0.9)


def make_optimizers(loss):
    return [
        optim.Adam(actor_weights := list(loss.actor_network_params.values(True, True))),
        optim.Adam(
            [p for p in loss.parameters() if not any(p is q for q in actor_weights)],
            lr=3e-4,
        ),
    ]
