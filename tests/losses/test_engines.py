"""The losses under torch.compile, on CUDA, on two ranks, and over a long run."""

import gc
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torchrl import objectives
from torchrl.modules import GRUModule, LSTMModule

import rlnb
from tests.losses.builders import (
    FAST,
    Custom,
    Fused,
    assert_close,
    assert_train_alike,
    build,
    evaluate,
    make_batch,
    mlp,
    tensors_of,
    total,
)


def update(loss, batch, optimizer, updater):
    optimizer.zero_grad()
    total(loss(batch.copy())).backward()
    optimizer.step()
    updater.step()


@pytest.mark.filterwarnings("ignore")  # the compiler's own
class TestCompile:
    @pytest.fixture(autouse=True)
    def _forget_graphs(self):
        yield
        torch.compiler.reset()

    @pytest.mark.parametrize(
        ("name", "body"), [*((name, mlp) for name in FAST), ("DQNLoss", Custom)]
    )
    def test_one_graph_serves_every_update(self, name, body):
        compiled, backend = build(rlnb, name, body), CompileCounterWithBackend("eager")
        compiled(make_batch(name))  # TorchRL builds the estimator and the target entropy here
        compiled.compile(backend=backend, fullgraph=True)
        theirs = build(objectives, name, body)
        assert_train_alike(compiled, theirs, make_batch(name), steps=3, updater=rlnb.SoftUpdate)
        assert backend.frame_count == 1

    def test_the_general_path(self):
        compiled = build(rlnb, "DiscreteIQLLoss")
        batch = make_batch("DiscreteIQLLoss")
        value_loss = torch.compile(compiled.value_loss, backend="aot_eager", fullgraph=True)
        assert_close(value_loss(batch), build(objectives, "DiscreteIQLLoss").value_loss(batch))

    @pytest.mark.parametrize("functional", [False, True])
    def test_a_graph_break_in_a_users_layer(self, functional):
        class Breaking(Custom):
            def forward(self, *inputs):
                torch._dynamo.graph_break()
                return super().forward(*inputs)

        compiled = build(rlnb, "DQNLoss", Breaking, functional=functional)
        compiled.compile(backend="eager")
        assert_train_alike(compiled, build(objectives, "DQNLoss", Breaking), make_batch("DQNLoss"))

    def test_a_recurrent_loss_with_resets_that_move(self):
        compiled, eager = (build(rlnb, "DiscreteSACLoss", LSTMModule, LSTMModule) for _ in range(2))
        compiled.compile(backend="eager")
        for reset in (2, 4):
            batch = make_batch("DiscreteSACLoss", (2, 6))
            batch["is_init"][0, reset] = True
            assert_close(evaluate(compiled, batch), evaluate(eager, batch))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", [*FAST, "CQLLoss", "REDQLoss"])
@pytest.mark.parametrize("body", [LSTMModule, GRUModule, Fused])
def test_cudnn_after_flatten_parameters(name, body):
    """cuDNN moves an RNN's weights into one buffer. The loss and its targets must follow them."""
    batch = make_batch(name, (2, 6))
    batch["is_init"][0, 2] = True
    batch, states = batch.to("cuda"), []
    for flatten in (False, True):
        loss = build(rlnb, name, body, body).to("cuda")
        optimizer, updater = (
            torch.optim.SGD(loss.parameters(), 0.05),
            rlnb.SoftUpdate(loss, tau=0.1),
        )
        before = tensors_of(loss)
        # Without cuDNN the weights stay where they are, which makes that run the reference.
        with torch.backends.cudnn.flags(enabled=flatten, allow_tf32=False):
            for step in range(3):
                for network in loss.networks().values():
                    for part in network.modules():
                        if isinstance(part, nn.RNNBase):
                            part.flatten_parameters()
                torch.manual_seed(step)
                update(loss, batch, optimizer, updater)
        states.append(tensors_of(loss))
        moved = [key for key in before if not torch.equal(before[key], states[-1][key])]
        assert any(key.startswith("target_") and "weight_hh" in key for key in moved)
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


RANK_CASES = [("DiscreteSACLoss", mlp), ("DiscreteSACLoss", LSTMModule), ("DQNLoss", Custom)]


def train_on_rows(name, body, rows, wrap):
    loss = build(rlnb, name, body, body)
    model = wrap(loss)
    updater = rlnb.SoftUpdate(loss, tau=0.1)
    optimizer = torch.optim.SGD(loss.parameters(), lr=0.05)
    for seed in range(4):
        update(model, make_batch(name, (4, 5), seed=seed)[rows], optimizer, updater)
    return tensors_of(loss)


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    meeting = {"init_method": (folder / "store").as_uri(), "timeout": timedelta(seconds=120)}
    dist.init_process_group("gloo", rank=rank, world_size=2, **meeting)

    def wrap(loss):
        for parameter in loss.parameters():  # rank 0's weights must win
            parameter.data.add_(rank)
        return DistributedDataParallel(loss)

    rows = slice(2 * rank, 2 * rank + 2)
    states = [train_on_rows(name, body, rows, wrap) for name, body in RANK_CASES]
    torch.save(states, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_stay_in_step_and_equal_one_process_on_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    alone = [train_on_rows(name, body, slice(4), lambda loss: loss) for name, body in RANK_CASES]
    assert_close(first, alone)


def live_objects():
    gc.collect()
    objects = gc.get_objects()
    return len(objects), sum(type(value) is torch.Tensor for value in objects)


@pytest.mark.parametrize(
    ("name", "body", "updates"),
    [("DQNLoss", mlp, 10_000), ("SACLoss", Fused, 100), ("DiscreteSACLoss", LSTMModule, 150)],
)
def test_memory_stays_flat(name, body, updates):
    loss, batch = build(rlnb, name, body, body), make_batch(name, (3, 8))
    training = torch.optim.SGD(loss.parameters(), lr=1e-4), rlnb.SoftUpdate(loss, tau=0.1)
    counts = []
    for length in (100, updates):
        for _ in range(length):
            batch["is_init"] = torch.rand(3, 8, 1) < 0.2
            update(loss, batch, *training)
        counts.append(live_objects())
    (objects, tensors), (objects_after, tensors_after) = counts
    assert tensors_after <= tensors + 10 and objects_after < objects + 100


@pytest.mark.parametrize("name", FAST)
def test_a_checkpoint_resumes_exactly(name, tmp_path):
    def start():
        loss = build(rlnb, name)
        updater = rlnb.SoftUpdate(loss, tau=0.1)
        return loss, torch.optim.Adam(loss.parameters(), lr=0.01), updater

    def go_on(loss, *training):
        torch.manual_seed(0)
        for seed in range(3):
            update(loss, make_batch(name, seed=seed), *training)
        return tensors_of(loss)

    run, resumed = start(), start()
    go_on(*run)
    torch.save([part.state_dict() for part in run], tmp_path / "checkpoint.pt")
    states = torch.load(tmp_path / "checkpoint.pt", weights_only=False)
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    torch.testing.assert_close(go_on(*resumed), go_on(*run), atol=0, rtol=0)
