"""What one function does in a training loop, judged by its module, its name and its class."""

import fnmatch
import inspect
import re
import sys
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from types import CodeType


class Role(Enum):
    ENV = auto()
    WRAPPER = auto()
    COLLECTION = auto()
    STEPPING = auto()  # the part of collection that calls the policy
    BUFFER = auto()
    LOSS = auto()
    BACKWARD = auto()
    OPTIMIZER = auto()
    TARGET = auto()
    KEYED_MODULE = auto()  # a module that reads and writes a TensorDict
    LAYER = auto()  # a module that computes on tensors
    BOOKKEEPING = auto()
    PROCESSES = auto()  # talks to other processes
    LIBRARY = auto()  # serves its caller, whoever that is
    USER = auto()


# Each pattern is "module:function", and the first that matches decides.
_BY_NAME = [
    (Role.USER, "rlnb.lessons.* rlnb.benchmarks.*"),
    (Role.TARGET, "rlnb.targets* torchrl.objectives.utils:step *.common.utils:polyak_update"),
    (Role.LAYER, "torch.nn.modules.*:forward torchrl.modules.models.*:forward"),
    (Role.LIBRARY, "rlnb.networks._rules:fusable rlnb.networks._rules:core_of"),
    (Role.LAYER, "rlnb.networks._rules:*"),
    (Role.KEYED_MODULE, "rlnb.networks._calling:*"),
    (Role.LAYER, "rlnb.losses.*:_fused rlnb.losses.*:_packed"),
    (Role.LOSS, "torchrl.objectives.* rlnb.losses* rlnb.advantages:*"),
    (Role.BACKWARD, "torch._tensor:backward torch.autograd:backward torch.autograd:grad"),
    (Role.OPTIMIZER, "torch.optim.* torch.nn.utils.clip_grad:*"),
    (Role.BUFFER, "torchrl.data.replay_buffers* rlnb.replay* stable_baselines3.common.buffers:*"),
    (Role.KEYED_MODULE, "tensordict.nn.*:forward tensordict.nn.common:* torchrl.modules.*"),
    (Role.KEYED_MODULE, "torchrl.envs.utils:forward rlnb.subsequence*:forward"),
    (Role.WRAPPER, "rlnb.rollouts.stepping.direct:* rlnb.rollouts.stepping.gym:*"),
    (Role.WRAPPER, "rlnb.rollouts.stepping.resets:* rlnb.rollouts.stepping.random_actions:act"),
    (Role.STEPPING, "torchrl.*:rollout torchrl.envs.*:_rollout_* rlnb.rollouts*"),
    (Role.COLLECTION, "torchrl.collectors.*"),
    (Role.ENV, "gymnasium.* gym.* dm_control.* pettingzoo.* vmas.* torchrl.envs.custom.*"),
    (Role.WRAPPER, "torchrl.envs.* rlnb.mdp* stable_baselines3.common.vec_env.*"),
    (Role.BOOKKEEPING, "tensordict.* torch.distributions.*"),
    (Role.PROCESSES, "multiprocessing.connection:* multiprocessing.popen_* multiprocessing.pool:*"),
    (Role.PROCESSES, "multiprocessing.queues:* torch.distributed.distributed_c10d:all_* ray.*"),
    (Role.LIBRARY, "torch:* torch.* torchrl.* rlnb.* numpy.* pyvers.* hoptorch.*"),
]

# The user's own subclasses: the base class, its methods, and their role.
_BY_CLASS = [
    ("gymnasium:Env", "step reset", Role.ENV),
    ("torchrl.envs:GymLikeEnv", "_step _reset", Role.WRAPPER),
    ("torchrl.envs:TransformedEnv", "_step _reset", Role.WRAPPER),
    ("torchrl.envs:EnvBase", "_step _reset", Role.ENV),
    ("torchrl.envs:EnvBase", "step reset step_and_maybe_reset rand_action", Role.WRAPPER),
    ("torchrl.envs:Transform", "_step _reset _call _inv_call _apply_transform", Role.WRAPPER),
    ("torchrl.data:ReplayBuffer", "add extend sample", Role.BUFFER),
    ("torchrl.objectives:LossModule", "forward", Role.LOSS),
    ("torchrl.objectives.utils:TargetNetUpdater", "step", Role.TARGET),
    ("torch.optim:Optimizer", "step", Role.OPTIMIZER),
    ("tensordict.nn:TensorDictModuleBase", "forward", Role.KEYED_MODULE),
    ("torch.nn:Module", "forward", Role.LAYER),
]


def matches(name: str, patterns: str) -> bool:
    return _compiled(patterns).match(name) is not None


@cache
def _compiled(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, patterns.split())))


def role_of(module: str, code: CodeType) -> Role:
    name = f"{module}:{code.co_name}"
    role = next((role for role, patterns in _BY_NAME if matches(name, patterns)), Role.USER)
    if role is not Role.USER:
        return role
    for base, methods, role in _BY_CLASS:
        if code.co_name in methods.split() and _is_method(code, base):
            return role
    return Role.LIBRARY if module.partition(".")[0] in sys.stdlib_module_names else Role.USER


def _is_method(code: CodeType, base: str) -> bool:
    # Reading `self` from the frame would be simpler, but that keeps all its locals alive.
    module, name = base.split(":")
    root = getattr(sys.modules.get(module), name, None)  # a sample must not start an import
    if root is None:
        return False
    methods = (vars(subclass).get(code.co_name) for subclass in _subclasses(root))
    return any(getattr(inspect.unwrap(m), "__code__", None) is code for m in methods if m)


def _subclasses(root: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(root):
        yield subclass
        yield from _subclasses(subclass)
