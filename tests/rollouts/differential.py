"""Random collectors, run by TorchRL and by rlnb, over the transforms that TorchRL ships.

Left out are those for buffers, text, video, chunks of actions, particular robots and pretrained
models. The simulator's inner state changes as it runs, and things are edited between batches. For
a long run, from the project's root: `python -m tests.rollouts.differential ROUNDS`.
"""

import random
import sys
import warnings
from collections import Counter
from functools import partial
from importlib.util import find_spec

import gymnasium
import numpy as np
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import collectors, data, modules, record
from torchrl.envs import GymWrapper, SerialEnv, TransformedEnv
from torchrl.envs import transforms as t

import rlnb
from tests.rollouts.support import assert_same

Box = gymnasium.spaces.Box


class Lives:
    left = 3

    def lives(self):
        return self.left


class Game(gymnasium.Env):
    """Its position, its lives, its picture and the length of its episodes keep changing."""

    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"

    def __init__(self, is_discrete, length):
        self.ale, self.length, self.gain, self.time = Lives(), length, 1.0, 0
        self.position = np.zeros(3, np.float32)
        self.action_space = gymnasium.spaces.Discrete(3) if is_discrete else Box(-2, 2, (2,))
        self.observation_space = gymnasium.spaces.Dict(
            observation=Box(-np.inf, np.inf, (3,)),
            wide=Box(-np.inf, np.inf, (3,), np.float64),
            pixels=Box(0, 255, (4, 4, 3), np.uint8),
            success=Box(0, 1, (1,)),
            action_mask=Box(0, 1, (3,), bool),
        )

    def render(self):
        return (np.arange(48).reshape(4, 4, 3) + 7 * self.time).astype(np.uint8)

    def observe(self):
        return {
            "observation": self.position.copy(),
            "wide": self.position.astype(np.float64) / 3,
            "pixels": self.render(),
            "success": np.float32([self.time % 3 == 2]),
            "action_mask": np.arange(3) != self.time % 3,
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:] = self.np_random.normal(size=3)
        self.time, self.ale.left, self.length = 0, 3, self.length + 1
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.ale.left = 3 - 3 * self.time // self.length
        self.position += self.gain * np.sum(action) * self.np_random.normal(size=3)
        return self.observe(), float(self.position[0]), self.time == self.length, False, {}


class ReadsTheSimulator(t.Transform):
    def _step(self, tensordict, outcome):
        simulator = self.parent.base_env.unwrapped
        return outcome.set("reward", outcome["reward"] * simulator.gain + simulator.time)


SEEN, PIXELS = ["observation"], ["pixels"]


def on_images(make):
    return lambda: [t.ToTensorImage(), make()]


def counted(make):
    return lambda: [t.StepCounter(), make()]


def at_step_2(data):
    return data["step_count"][..., 0] == 2


def stand_still(data):
    return data.set("action", torch.zeros_like(data["action"]))


def doubled():
    return TensorDictModule(partial(torch.mul, other=2), SEEN, SEEN)


TRANSFORMS = {
    "ActionDiscretizer": lambda: t.ActionDiscretizer(3),
    "ActionMask": t.ActionMask,
    "ActionScaling": t.ActionScaling,
    "BatchSizeTransform": lambda: t.BatchSizeTransform(reshape_fn=lambda data: data.unsqueeze(0)),
    "BinarizeReward": t.BinarizeReward,
    "CatFrames": lambda: t.CatFrames(2, -1, SEEN, ["frames"]),
    "CatTensors": lambda: t.CatTensors(["observation", "success"], "joined", del_keys=False),
    "ClipTransform": lambda: t.ClipTransform(SEEN, low=-1, high=1),
    "Compose": lambda: t.Compose(t.Compose(t.RewardScaling(1, 2))),
    "ConditionalPolicySwitch": counted(lambda: t.ConditionalPolicySwitch(stand_still, at_step_2)),
    "ConditionalSkip": counted(lambda: t.ConditionalSkip(at_step_2)),
    "DTypeCastTransform": lambda: t.DTypeCastTransform(torch.uint8, torch.float32),
    "DeviceCastTransform": lambda: t.DeviceCastTransform("cpu"),
    "DiscreteActionProjection": lambda: t.DiscreteActionProjection(3, 5),
    "DoneTransform": t.DoneTransform,
    "DoubleToFloat": t.DoubleToFloat,
    "EndOfLifeTransform": t.EndOfLifeTransform,
    "ExcludeTransform": lambda: t.ExcludeTransform("wide"),
    "ExpandAs": lambda: t.ExpandAs("success", "observation", "spread"),
    "FiniteTensorDictCheck": t.FiniteTensorDictCheck,
    "FlattenAction": lambda: t.FlattenAction(-1, -1),
    "FlattenObservation": lambda: t.FlattenObservation(-3, -1, PIXELS),
    "FrameSkipTransform": lambda: t.FrameSkipTransform(2),
    "GrayScale": on_images(t.GrayScale),
    "Hash": lambda: t.Hash(["success"], ["hash"], hash_fn=lambda x: (x.sum(-1) * 7).long()),
    "InitTracker": t.InitTracker,
    "LastAction": t.LastAction,
    "LineariseRewards": lambda: t.LineariseRewards(["reward"], weights=[2.0]),
    "ModuleTransform": lambda: t.ModuleTransform(module=doubled()),
    "NextObservationDelta": lambda: t.NextObservationDelta(SEEN),
    "NoopResetEnv": lambda: t.NoopResetEnv(2),
    "ObservationNorm": lambda: t.ObservationNorm(1.0, 2.0, SEEN),
    "PermuteTransform": lambda: t.PermuteTransform((-1, -3, -2), PIXELS),
    "PixelRenderTransform": lambda: record.PixelRenderTransform(["view"], as_non_tensor=False),
    "PolicyVersion": t.PolicyVersion,
    "RNDTransform": lambda: t.RNDTransform(nn.Linear(3, 2), nn.Linear(3, 2)),
    "RandomTruncationTransform": counted(lambda: t.RandomTruncationTransform(2, 5, prob=0.5)),
    "RemoveEmptySpecs": t.RemoveEmptySpecs,
    "RenameTransform": lambda: t.RenameTransform(["wide"], ["renamed"]),
    "RewardClipping": lambda: t.RewardClipping(-1, 1),
    "RewardScaling": lambda: t.RewardScaling(1, 2),
    "RewardSum": t.RewardSum,
    "SelectTransform": lambda: t.SelectTransform("observation"),
    "SignTransform": t.SignTransform,
    "SqueezeTransform": lambda: t.SqueezeTransform(-1, in_keys=["success"]),
    "Stack": lambda: [
        t.RenameTransform(SEEN, ["a"], create_copy=True),
        t.RenameTransform(SEEN, ["b"], create_copy=True),
        t.Stack(["a", "b"], "both"),
    ],
    "StepCounter": lambda: t.StepCounter(6),
    "SuccessReward": t.SuccessReward,
    "TargetReturn": lambda: t.TargetReturn(3.0),
    "TensorDictPrimer": lambda: t.TensorDictPrimer(
        z=data.Unbounded(2), random=True, expand_specs=True
    ),
    "TerminateTransform": lambda: t.TerminateTransform(lambda td: td["observation"][..., :1] > 2),
    "TimeMaxPool": lambda: t.TimeMaxPool(SEEN, T=2),
    "Timer": t.Timer,
    "ToTensorImage": t.ToTensorImage,
    "TrajCounter": t.TrajCounter,
    "UnaryTransform": lambda: t.UnaryTransform(SEEN, ["bent"], fn=torch.tanh),
    "UnsqueezeTransform": lambda: t.UnsqueezeTransform(-1, in_keys=["success"]),
    "VecNorm": lambda: t.VecNorm(SEEN),
    "VecNormV2": lambda: t.VecNormV2(SEEN),
    "gSDENoise": lambda: t.gSDENoise(3, 2),
    "a transform that reads the simulator": ReadsTheSimulator,
}
if find_spec("torchvision"):
    for kind in (t.CenterCrop, t.Crop, t.Resize):
        TRANSFORMS[kind.__name__] = on_images(partial(kind, 2))
DISCRETE = {"ActionMask", "DiscreteActionProjection"}
CONTINUOUS = {"ActionDiscretizer", "ActionScaling", "FlattenAction"}
COMPANIONS = ["InitTracker", "RewardSum", "DoubleToFloat", "RewardScaling", "VecNormV2"]
# The sum is then in no spec. TorchRL keeps it at 0 and rlnb advances it, as the manual lists.
DIFFERS = "SelectTransform", "RewardSum"


def make_policy(env, is_masked):
    spec = env.action_spec_unbatched
    if isinstance(spec, data.Bounded):
        body = nn.Sequential(nn.Linear(3, 2 * spec.shape[-1]), NormalParamExtractor())
        head = {"in_keys": ["loc", "scale"], "distribution_class": modules.TanhNormal}
        return modules.ProbabilisticActor(TensorDictModule(body, SEEN, ["loc", "scale"]), **head)
    if type(spec) is not data.OneHot:
        return None
    mask = {"action_mask_key": "action_mask"} if is_masked else {}
    actor = modules.QValueActor(nn.Linear(3, spec.n), in_keys=SEEN, spec=spec, **mask)
    return TensorDictSequential(actor, modules.EGreedyModule(env.action_spec, 0.3, 0.3, **mask))


def simulators(env):
    base = env.base_env
    return [each.unwrapped for each in (base._envs if isinstance(base, SerialEnv) else [base])]


def train(env, policy, collector):
    for weight in policy.parameters() if policy else ():
        weight.data.mul_(-0.9)


def retune(env, policy, collector):
    for simulator in simulators(env):
        simulator.gain += 1


def switch_modes(env, policy, collector):
    env.train(not env.training)


EDITS = [train, retune, switch_modes, lambda env, policy, collector: collector.reset(), None, None]


def batches(kind, name, seed):
    """The batches and the random state of the case that `name` and `seed` stand for."""
    draw = random.Random(f"{name} {seed}")
    is_discrete = name in DISCRETE or (name not in CONTINUOUS and draw.random() < 0.5)
    makers = [partial(Game, is_discrete, draw.randint(4, 9)) for _ in range(2)]
    envs = [lambda make=make: GymWrapper(make()) for make in makers]
    # The first seed gives each transform its plainest case.
    is_batch, names = seed and draw.random() < 0.3, [name]
    others = [each for each in COMPANIONS if each != name and (name, each) != DIFFERS]
    names += draw.sample(others, seed and draw.randint(0, 2))
    draw.shuffle(names)
    torch.manual_seed(seed)
    np.random.seed(seed)
    env = TransformedEnv(SerialEnv(2, envs) if is_batch else envs[0](), t.Compose())
    for made in (TRANSFORMS[each]() for each in names):
        for transform in made if isinstance(made, list) else [made]:
            env.append_transform(transform)
    env.set_seed(seed)
    policy = make_policy(env, name == "ActionMask")
    options = {"capture": draw.choice([None, True, True])}
    frames = draw.randint(5, 12) * env.batch_size.numel()
    own = options if kind is rlnb.Collector else {}
    collector, results = kind(env, policy, frames_per_batch=frames, **own), []
    for edit in draw.choices(EDITS, k=4):
        results.append(collector.next())
        if edit is not None:
            edit(env, policy, collector)
    if name == "Timer":  # no two runs take the same time, but each step must be timed anew
        keys = [key for key in results[0].keys(True, True) if "time" in str(key)]
        assert len(results[-1]["time_policy"].unique()) > 2
        results = [each.exclude(*keys) for each in results]
    return [*results, torch.get_rng_state()], collector


def compare(name, seed):
    """Raises if rlnb's batches are not TorchRL's. Otherwise it says how they were made."""
    try:
        expected, _ = batches(collectors.Collector, name, seed)
    except Exception:
        return "TorchRL cannot run it"
    actual, collector = batches(rlnb.Collector, name, seed)
    for pair in zip(expected, actual, strict=True):
        assert_same(*pair)
    return "replayed" if rlnb.explain(collector).facts.get("steps replayed whole") else "eager"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        for name in TRANSFORMS:
            try:
                counts[compare(name, seed)] += 1
            except Exception as error:
                counts["DIFFERENT"] += 1
                print(name, seed, repr(error)[:200])
    print(dict(counts))
