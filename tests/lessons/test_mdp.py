import re

import torch
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv

from tests.lessons.test_course import NOTEBOOKS, cells


def test_the_closing_loop_stores_no_autograd_graph():
    (lesson,) = (path for path in NOTEBOOKS if path.name.startswith("03"))
    (code,) = re.findall(
        r"```python\n(.*?)```", "".join(cells(lesson, "markdown")[-1]["source"]), re.S
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(20))
    policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    exec(
        code.replace("1000", "20"),
        {"env": GymEnv("Pendulum-v1"), "policy": policy, "buffer": buffer},
    )
    assert len(buffer) == 20
    assert not buffer[:].requires_grad
