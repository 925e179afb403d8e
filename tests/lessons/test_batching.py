import torch
from tensordict import TensorDict

from rlnb.batching import vmap
from rlnb.lessons.exercises import batching as exercises


def test_the_shape_exercise_describes_vmap():
    for batch, feature, in_dim, out_dim in exercises.shape_exercise.cases():
        data = TensorDict(x=torch.empty(batch + feature), batch_size=batch)
        shape = vmap(lambda row: row, in_dim, out_dim)(data)["x"].shape
        assert list(shape) == exercises.shape_exercise.solution(batch, feature, in_dim, out_dim)
