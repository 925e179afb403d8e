import torch
from tensordict import TensorDict

from rlnb.batching import vmap
from rlnb.lessons import batching


def test_the_shape_exercise_describes_vmap():
    for batch, feature, in_dim, out_dim in batching.shape_exercise.cases():
        data = TensorDict(x=torch.empty(batch + feature), batch_size=batch)
        shape = vmap(lambda row: row, in_dim, out_dim)(data)["x"].shape
        assert list(shape) == batching.shape_exercise.solution(batch, feature, in_dim, out_dim)
