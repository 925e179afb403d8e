"""The exercises of lesson 10."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from types import SimpleNamespace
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


class _Kernel:
    """All that an answer may know of a kernel: its name."""

    def __init__(self, name: str) -> None:
        self.overloadpacket = SimpleNamespace(__name__=name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        raise lab.Disagreement(
            f"It asks for `op.{attribute}`. Decide from the name and the tensors."
        )

    def __repr__(self) -> str:
        return f"aten.{self.overloadpacket.__name__}"


def _calls(x: Tensor) -> list[tuple[str, tuple[Any, ...]]]:
    """Kernels, each with its arguments."""
    alone = (
        "t neg unbind clone detach alias squeeze relu_ sum zeros_like diagonal contiguous flatten"
    )
    return [
        ("select", (x, 0, len(x) - 1)),
        ("mul_", (x.clone(), x)),
        *((name, (x,)) for name in alone.split()),
        ("expand", (x, [2, *x.shape])),
        ("max", (x, 0)),
        ("split", (x, 1)),
        ("reshape", (x.T, [-1])),  # a view of some shapes, and a copy of others
        ("equal", (x, x)),
        ("cat", ([x, x],)),
        ("ones", ([2],)),
        ("view_as", (x, x.clone())),
    ]


def _call(name: str, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], Any]:
    return _Kernel(name), args, getattr(aten, name)(*args)


def _kernels() -> Iterator[tuple[Any, tuple[Any, ...], Any]]:
    return (_call(*call) for call in _calls(torch.arange(6.0).view(2, 3)))


def _any_kernel(draw: lab.Draw) -> tuple[Any, tuple[Any, ...], Any]:
    return _call(*draw.choice(*_calls(draw.tensor(*draw.shape(2, 2)))))


def _shares_memory(op: Any, args: tuple[Any, ...], result: Any) -> bool:
    return only_makes_a_view(aten.t.default, args, result)


def _starts_at_the_same_address(op: Any, args: tuple[Any, ...], result: Any) -> bool:
    first = result[0] if isinstance(result, (list, tuple)) else result
    return only_makes_a_view(op, args, result) and first.data_ptr() == args[0].data_ptr()


finding_views = lab.Exercise(
    only_makes_a_view,
    _kernels,
    inputs=_any_kernel,
    mistakes={
        _starts_at_the_same_address: (
            "A view may start in the middle of its base. Compare the storages, not the tensors."
        ),
        _shares_memory: "A kernel that works in place returns its input too, but it does work.",
        lambda op, args, result: (
            op.is_view
        ): "Compare the storage of each result with those of `args`.",
    },
)


def make_guard(network: nn.Module) -> Callable[[], bool]:
    def facts() -> Any:
        modes = [(layer, layer.training) for layer in network.modules()]
        # Holding a storage keeps any new tensor from taking its address.
        memory = [p.untyped_storage() for p in network.parameters()]
        return modes, memory, [p.requires_grad for p in network.parameters()]

    recorded = facts()
    return lambda: facts() == recorded


def _train(network: nn.Module) -> None:
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(1)


def _swap(net: nn.Sequential, n: int) -> None:
    net[n - 1], net[n] = net[n], net[n - 1]


def _cast_the_last_weight(layer: nn.Module) -> None:
    for weight in [*layer.parameters()][-1:]:
        weight.data = weight.data.double()


# Each takes the module that holds a layer, and the layer's place in it.
_EDITS: dict[str, Callable[[Any, int], Any]] = {
    "nothing is done to": lambda net, n: None,
    "an optimizer trains": lambda net, n: _train(net[n]),
    "eval() is called on": lambda net, n: net[n].eval(),
    "train() is called on": lambda net, n: net[n].train(),
    "double() is called on": lambda net, n: net[n].double(),
    "double() and then float() are called on": lambda net, n: net[n].double().float(),
    "the last weight is cast in": lambda net, n: _cast_the_last_weight(net[n]),
    "requires_grad_() is called on": lambda net, n: net[n].requires_grad_(),
    "the last weight is frozen in": lambda net, n: [
        p.requires_grad_(False) for p in [*net[n].parameters()][-1:]
    ],
    "frozen and thawed weights change places in": lambda net, n: [
        p.requires_grad_(not p.requires_grad) for p in net[n].parameters()
    ],
    "its neighbour changes places with": _swap,
    "a Tanh replaces": lambda net, n: net.__setitem__(n, nn.Tanh().train(net[n].training)),
    "a layer of the same class replaces": lambda net, n: net.__setitem__(n, deepcopy(net[n])),
}


def _edits() -> Iterator[tuple[nn.Module, str, str]]:
    for layer in "01":
        for edit in _EDITS:
            yield nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Linear(2, 1)), edit, layer


def _any_edit(draw: lab.Draw) -> tuple[nn.Module, str, str]:
    inner = nn.Sequential(*draw.some([nn.Linear(2, 2), nn.Dropout(), nn.LayerNorm(2)], fewest=1))
    network = nn.Sequential(*draw.shuffled([nn.Linear(2, 2), inner, nn.ReLU()]))
    network.train(not draw.flag()).requires_grad_(not draw.flag())
    layers = [name for name, _ in network.named_modules() if name]
    if draw.flag():
        for layer in network.modules():
            layer.training = draw.flag()
        for weight in network.parameters():
            weight.requires_grad_(weight.ndim == 1)
    return network, draw.choice(*_EDITS), draw.choice(*layers)


def _guard_then_edit(make: Callable[..., Any], network: nn.Module, edit: str, layer: str) -> Any:
    # As a tape would, this keeps the old layers and memory, so that no address is used again.
    _kept = [*network.modules(), *(p.data for p in network.parameters())]
    still_holds, (holder, _, place) = make(network), layer.rpartition(".")
    before = bool(still_holds())
    _EDITS[edit](network.get_submodule(holder), int(place))
    return {
        "before the edit": before,
        "after it": bool(still_holds()),
        "asked again": bool(still_holds()),
    }


def _compares_types(network: nn.Module) -> Callable[[], bool]:
    def facts() -> Any:
        modes = [(type(layer), layer.training) for layer in network.modules()]
        return modes, [(p.data_ptr(), p.requires_grad) for p in network.parameters()]

    recorded = facts()
    return lambda: facts() == recorded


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
    inputs=_any_edit,
    trials=100,
    run=_guard_then_edit,
    mistakes={
        _compares_values: "A tape reads the weights where they lie, so their values may change.",
        _asks_only_the_top: "Each layer has a mode of its own. Go through `network.modules()`.",
        _compares_objects: "A cast keeps the Parameter and gives it new memory. Ask `data_ptr()`.",
        _compares_types: "A layer of the same class may differ. Keep the layer itself.",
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


def _step_on_two_batches(prepare: Any, weight: Tensor, x: Tensor, y: Tensor, rate: float) -> Any:
    step = prepare(weight, x, y, rate)
    step()
    x.mul_(2), y.add_(1)  # the next batch arrives in the same memory
    step()
    return {"weight": weight, "x": x, "y": y}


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


def _any_regression(draw: lab.Draw) -> tuple[Tensor, Tensor, Tensor, float]:
    rows, (inputs, outputs) = draw.length(100), draw.shape(2, 2)
    shapes = (inputs, outputs), (rows, inputs), (rows, outputs)
    weight, x, y = (draw.tensor(*shape) for shape in shapes)
    return weight, x, y, draw.choice(0.125, 0.01, 0.0)


fast_step = lab.Exercise(
    prepare_step,
    _regressions,
    inputs=_any_regression,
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
