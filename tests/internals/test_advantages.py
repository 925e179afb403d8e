from contextlib import nullcontext

import torch
from tensordict import TensorDict
from torchrl.objectives.value import GAE

from rlnb._internals.advantages import gae_methods_with


def test_each_method_calls_the_recursion_that_it_was_given_and_torchrls_do_not():
    def constant(number):
        return lambda *_, done, terminated, time_dim: (torch.full((3, 1), number),) * 2

    ones = torch.ones(3, 1)
    following = {"state_value": ones, "reward": ones, "done": ones.bool()}
    batch = TensorDict(state_value=ones, next=following, batch_size=[3])
    forward, value_estimate = gae_methods_with(
        constant(7.0), constant(8.0), lambda gae, batch, time_dim: nullcontext(batch)
    )
    for vectorized, expected in [(False, 7), (True, 8)]:
        gae = GAE(gamma=0.5, lmbda=0.5, value_network=None, vectorized=vectorized)
        assert forward(gae, batch)["advantage"].eq(expected).all()
        assert value_estimate(gae, batch).eq(8).all()
        assert gae(batch)["advantage"].eq(0).all()
