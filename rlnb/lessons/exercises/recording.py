"""The exercises of lesson 10."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import rlnb
from rlnb import lab

aten = torch.ops.aten
Step = Callable[[], Any]


def only_makes_a_view(op: Any, args: tuple[Any, ...], result: Any) -> bool:
    results = result if isinstance(result, (list, tuple)) else [result]
    if op.overloadpacket.__name__.endswith("_") or not all(map(torch.is_tensor, results)):
        return False
    given = {x.untyped_storage().data_ptr() for x in args if torch.is_tensor(x)}
    return all(x.untyped_storage().data_ptr() in given for x in results)


def _kernels() -> Iterator[tuple[Any, tuple[Any, ...], Any]]:
    x = torch.arange(6.0).view(2, 3)
    calls = [
        (aten.t.default, (x,)),
        (aten.neg.default, (x,)),
        (aten.select.int, (x, 0, 1)),
        (aten.mul_.Tensor, (x.clone(), x)),
        (aten.clone.default, (x,)),
        (aten.expand.default, (x, [2, 2, 3])),
        (aten.unbind.int, (x,)),
        (aten.max.dim, (x, 0)),
        (aten.equal.default, (x, x)),
    ]
    for op, args in calls:
        yield op, args, op(*args)


def _shares_memory(op: Any, args: tuple[Any, ...], result: Any) -> bool:
    return only_makes_a_view(aten.t.default, args, result)


def _starts_at_the_same_address(op: Any, args: tuple[Any, ...], result: Any) -> bool:
    first = result[0] if isinstance(result, (list, tuple)) else result
    return only_makes_a_view(op, args, result) and first.data_ptr() == args[0].data_ptr()


finding_views = lab.Exercise(
    only_makes_a_view,
    _kernels,
    mistakes={
        _starts_at_the_same_address: (
            "A view may start in the middle of its base. Compare the storages, not the tensors."
        ),
        _shares_memory: "A kernel that works in place returns its input too, but it does work.",
    },
)


def make_guard(network: nn.Module) -> Callable[[], bool]:
    def facts() -> Any:
        modes = [(layer, layer.training) for layer in network.modules()]
        # Holding a storage keeps any new tensor from taking its address.
        memory = [(p.untyped_storage(), p.data_ptr()) for p in network.parameters()]
        return modes, memory, [p.requires_grad for p in network.parameters()]

    recorded = facts()
    return lambda: facts() == recorded


_EDITS: dict[str, Callable[[Any], Any]] = {
    "nothing": lambda net: None,
    "an optimizer's step": lambda net: net[0].weight.data.add_(1),
    "network.eval()": lambda net: net.eval(),
    "network[1].eval()": lambda net: net[1].eval(),
    "network.double()": lambda net: net.double(),
    "network[0].requires_grad_(False)": lambda net: net[0].requires_grad_(False),
    "network[1] = nn.Tanh()": lambda net: net.__setitem__(1, nn.Tanh()),
}


def _edits() -> Iterator[tuple[nn.Module, str]]:
    for edit in _EDITS:
        yield nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 1)), edit


def _guard_then_edit(make: Callable[..., Any], network: nn.Module, edit: str) -> bool:
    still_holds = make(network)
    _EDITS[edit](network)
    return bool(still_holds())


def _compares_values(network: nn.Module) -> Callable[[], bool]:
    holds, values = make_guard(network), [p.clone() for p in network.parameters()]
    return lambda: holds() and all(map(torch.equal, values, network.parameters()))


def _asks_only_the_top(network: nn.Module) -> Callable[[], bool]:
    def facts() -> Any:
        return network.training, [(p.data_ptr(), p.requires_grad) for p in network.parameters()]

    recorded = facts()
    return lambda: facts() == recorded


def _compares_objects(network: nn.Module) -> Callable[[], bool]:
    def facts() -> Any:
        modes = [(layer, layer.training) for layer in network.modules()]
        return modes, [(id(p), p.requires_grad) for p in network.parameters()]

    recorded = facts()
    return lambda: facts() == recorded


guarding = lab.Exercise(
    make_guard,
    _edits,
    run=_guard_then_edit,
    mistakes={
        _compares_values: "A tape reads the weights where they lie, so their values may change.",
        _asks_only_the_top: "Each layer has a mode of its own. Go through `network.modules()`.",
        _compares_objects: "A cast keeps the Parameter and gives it new memory. Ask `data_ptr()`.",
    },
)


def autograd_step(weight: Tensor, x: Tensor, y: Tensor, rate: float) -> None:
    """One step of gradient descent on the mean squared error of `x @ weight`."""
    learner = weight.detach().requires_grad_()
    (gradient,) = torch.autograd.grad((x @ learner - y).square().mean(), learner)
    weight.sub_(rate * gradient)


def prepare_step(weight: Tensor, x: Tensor, y: Tensor, rate: float) -> Step:
    error, x_transposed, size = torch.empty_like(y), x.T, 2 * rate / y.numel()

    def step() -> None:
        torch.addmm(y, x, weight, beta=-1, out=error)
        weight.addmm_(x_transposed, error, alpha=-size)

    return step


def _regressions() -> Iterator[tuple[Tensor, Tensor, Tensor, float]]:
    yield torch.zeros(1, 1), torch.ones(1, 1), torch.ones(1, 1), 0.25
    yield torch.randn(3, 2), torch.randn(5, 3), torch.randn(5, 2), 0.1


def _step_on_two_batches(prepare: Any, weight: Tensor, x: Tensor, y: Tensor, rate: float) -> Tensor:
    step = prepare(weight, x, y, rate)
    step()
    x.mul_(2), y.add_(1)  # the next batch arrives in the same memory
    step()
    return weight


def _race(answer: Callable[..., Step]) -> dict[str, lab.Candidate]:
    start, x, y = torch.randn(16, 4), torch.randn(64, 16), torch.randn(64, 4)

    def contender(prepare: Callable[..., Step]) -> lab.Candidate:
        weight = start.clone()
        step = prepare(weight, x, y, 0.01)
        for _ in range(3):  # so that rlnb's is replaying
            step()
        return lab.Candidate(step, result=lambda _: weight)

    return {
        "naive autograd": contender(_with_autograd),
        "yours": contender(answer),
        "rlnb": contender(lambda *arguments: rlnb.capture(_with_autograd(*arguments))),
    }


def _with_autograd(weight: Tensor, x: Tensor, y: Tensor, rate: float) -> Step:
    return lambda: autograd_step(weight, x, y, rate)


fast_step = lab.Exercise(
    prepare_step,
    _regressions,
    run=_step_on_two_batches,
    prepares=True,
    rules=[lab.at_most(operations=4, allocations=0)],
    mistakes={
        _with_autograd: "Work out the gradient by hand, and give each product an `out=`.",
        lambda weight, x, y, rate: prepare_step(weight, x.clone(), y.clone(), rate): (
            "The next batch arrives in `x` and `y`. Keep views of them, not copies."
        ),
        lambda weight, x, y, rate: prepare_step(weight, x, y, rate * y.shape[1]): (
            "The mean is over every entry of the error, not only over its rows."
        ),
    },
    contenders=_race,
)
