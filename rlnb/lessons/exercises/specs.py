"""The exercises of lesson 2."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from scipy.stats import ks_2samp
from torch import Tensor
from torch.nn.functional import one_hot
from torchrl.data import Categorical, MultiCategorical

from rlnb import lab
from rlnb.benchmarks.specs import p_value, same_distribution
from rlnb.specs import rand, sampler

_DRAWS = 500  # enough to judge a distribution by
_FEW_MOVES = 12  # so few that each is drawn often


def _twice(function: Callable[..., Any], *case: Any) -> dict[str, Any]:
    return {"first call": function(*case), "second call": function(*case)}


def _random(fair: Callable[[Tensor, Tensor], None]) -> Callable[..., None]:
    """The draws are `fair`, if there are enough to tell, and the next call makes new ones."""

    def agree(expected: dict[str, Tensor], actual: dict[str, Any]) -> None:
        right, draws = expected["first call"], actual["first call"]
        assert isinstance(draws, Tensor), "return a tensor"
        assert draws.shape == right.shape, f"the shape is {[*draws.shape]}, not {[*right.shape]}"
        if len(right) >= _DRAWS:
            fair(right, draws)
            has_choice = not torch.equal(*expected.values())
            assert not (has_choice and torch.equal(*actual.values())), "each call draws the same"

    return agree


def draw_integers(low: int, high: int, samples: int) -> Tensor:
    return low + (torch.rand(samples) * (high - low + 1)).long()


def _ranges() -> Iterator[tuple[int, int, int]]:
    return ((low, high, 5000) for low, high in [(0, 1), (0, 2), (3, 3), (-2, 2), (-7, -4), (5, 20)])


def _fair_and_independent(expected: Tensor, actual: Tensor) -> None:
    """Counting in a circle is even too. So every pair of neighbours must be as likely as any."""
    same_distribution(expected, actual)
    first, second = (actual - actual.min()).reshape(-1, 2).T
    values = len(expected.unique())
    pairs = (first * values + second).bincount(minlength=values**2)
    assert values == 1 or p_value(pairs) > 1e-6, (
        "the counts are even, but a draw foretells the next"
    )


def _starts_from_a_float(work: lab.Work) -> str | None:
    has_choice = work.arguments["low"] < work.arguments["high"]
    if has_choice and not work.operations.keys() & {"rand", "rand_like", "uniform_"}:
        return "It does not use `torch.rand`."
    return None


def _any_range(draw: lab.Draw) -> tuple[int, int, int]:
    low = draw.choice(1, -1) * (draw.integer(0, 9) + draw.choice(0, 0, 10**8))
    width = draw.integer(*draw.choice((1, 10), (1, 10), (100, 200)))
    often = 2 * draw.integer(2000, 3000) + 1000 * width
    return low, low + width - 1, draw.choice(often, often, often, 1, 3)


integer_range = lab.Exercise(
    draw_integers,
    _ranges,
    inputs=_any_range,
    trials=30,
    run=_twice,
    agree=_random(_fair_and_independent),
    rules=[_starts_from_a_float],
    mistakes={
        lambda low, high, n: (low + torch.rand(n) * (high - low)).round().long(): (
            "Rounding gives each end half as wide a stretch as the others."
        ),
        lambda low, high, n: (low + torch.rand(n) * (high - low + 1)).long(): (
            "long() cuts toward zero, so it rounds a negative number up."
        ),
        lambda low, high, n: (low + torch.rand(n) * (high - low + 1)).floor().long(): (
            "Far from zero, a float32 skips integers. Add `low` once the draws are int64."
        ),
        lambda low, high, n: draw_integers(low, high - 1, n): "Both ends are included.",
        lambda low, high, n: low + torch.arange(n) % (high - low + 1): "These are not random.",
        lambda low, high, n: torch.randint(low, high + 1, (n,)): "Write randint yourself.",
    },
)


def encode_variables(indices: Tensor, sizes: list[int]) -> Tensor:
    widths = torch.tensor(sizes)
    starts = widths.cumsum(0) - widths
    codes = torch.zeros(*indices.shape[:-1], sum(sizes), dtype=torch.bool)
    return codes.scatter_(-1, indices + starts, True)


def _variables() -> Iterator[tuple[Tensor, list[int]]]:
    yield torch.tensor([1, 0]), [2, 3]
    for sizes in ([4], [2, 3], [3, 1, 5, 2], [2, 3] * 10):
        for shape in ((), (3,), (2, 4), (20,)):
            yield rand(MultiCategorical(sizes, remove_singleton=False), shape), sizes


def _forgets_the_starts(indices: Tensor, sizes: list[int]) -> Tensor:
    return torch.zeros(*indices.shape[:-1], sum(sizes)).scatter_(-1, indices, 1).bool()


def _one_variable_at_a_time(indices: Tensor, sizes: list[int]) -> Tensor:
    return torch.cat([one_hot(indices[..., i], n) for i, n in enumerate(sizes)], -1).bool()


def _shifts_in_place(indices: Tensor, sizes: list[int]) -> Tensor:
    indices += torch.tensor([0, *sizes[:-1]]).cumsum(0)
    return _forgets_the_starts(indices, sizes)


def _any_variables(draw: lab.Draw) -> tuple[Tensor, list[int]]:
    sizes = [draw.length() for _ in range(draw.integer(1, 5))]
    shape = draw.shape(most=3)
    return draw.laid_out(torch.stack([torch.randint(size, shape) for size in sizes], -1)), sizes


multi_one_hot = lab.Exercise(
    encode_variables,
    _variables,
    inputs=_any_variables,
    unchanged=["indices", "sizes"],
    rules=[lab.no_loop],
    mistakes={
        _forgets_the_starts: "Each variable's flags start where those of the one before it end.",
        _one_variable_at_a_time: "A cumsum gives every start, and one scatter_ does the rest.",
        _shifts_in_place: "`+=` writes into the caller's tensor.",
    },
)


def draw_from_rows(mask: Tensor) -> Tensor:
    seen = mask.cumsum(-1)
    rank = (torch.rand(len(mask), 1) * seen[:, -1:]).long()
    # The category of that rank comes after every position where `seen` has not passed it.
    return (seen <= rank).sum(-1)


def _masks() -> Iterator[tuple[Tensor]]:
    """A few different rows, each repeated, so that one call draws often from each."""
    few = [torch.tensor([[1, 0, 1]]), torch.tensor([[0, 1, 0], [1, 1, 1]])]
    few += [torch.rand(4, n).argsort(-1) <= torch.randint(n, (4, 1)) for n in (1, 4, 9)]
    return ((rows.bool().repeat(_DRAWS, 1),) for rows in few)


def _fair_in_each_row(expected: Tensor, actual: Tensor) -> None:
    distinct = len(expected) // _DRAWS
    for row in range(distinct):
        right, moves = expected[row::distinct], actual[row::distinct]
        try:
            if len(right.unique()) <= _FEW_MOVES:
                same_distribution(right, moves)
            else:
                test = ks_2samp(right.numpy(), moves.numpy(), method="asymp")
                assert test.pvalue > 1e-6, "some of the legal moves are drawn too seldom"
        except AssertionError as error:
            raise AssertionError(f"In the rows that equal row {row}, {error}") from None


def _draws_with_torch(work: lab.Work) -> str | None:
    uncounted = work.arguments["mask"].sum(-1).max() > 1 and not work.random_numbers
    return "Its random numbers are not torch's, so they cannot be counted." if uncounted else None


def _by_multinomial(mask: Tensor) -> Tensor:
    return mask.float().multinomial(1)[:, 0]


def _row_by_row(mask: Tensor) -> Tensor:
    return torch.cat([row.nonzero()[torch.randint(int(row.sum()), ())] for row in mask])


def _many_games(answer: Callable[[Tensor], Tensor]) -> dict[str, lab.Candidate]:
    mask = torch.rand(4096, 64).argsort(-1) < 32
    draws: dict[str, Callable[[], Tensor]] = {
        "naive multinomial": partial(_by_multinomial, mask),
        "yours": partial(answer, mask),
        "rlnb": sampler(Categorical(64, (4096,), mask=mask)),
    }
    # The draws differ by design. That each is legal is what must agree.
    return {
        name: lab.Candidate(draw, result=lambda moves: mask.gather(1, moves[:, None]))
        for name, draw in draws.items()
    }


def _any_masks(draw: lab.Draw) -> tuple[Tensor]:
    rows, repeats = draw.choice((1, _DRAWS), (2, _DRAWS), (3, _DRAWS), (1, 1), (3, 1))
    categories = draw.choice(draw.length(300), draw.length(40), 500)
    legal = [[draw.choice(draw.integer(1, _FEW_MOVES), categories)] for _ in range(rows)]
    mask = torch.rand(rows, categories).argsort(-1) < torch.tensor(legal)
    return (draw.laid_out(mask.repeat(repeats, 1)),)


masked_rows = lab.Exercise(
    draw_from_rows,
    _masks,
    inputs=_any_masks,
    trials=30,
    unchanged=["mask"],
    rules=[
        lab.no_loop,
        lab.without("multinomial"),
        _draws_with_torch,
        lab.at_most(random_numbers=len),
        lab.at_most(operations=25),
    ],
    contenders=_many_games,
    run=_twice,
    agree=_random(_fair_in_each_row),
    mistakes={
        lambda mask: mask.long().argmax(-1): "This is always the first legal move.",
        lambda mask: torch.randint(mask.shape[1], mask.shape[:1]): "This ignores the mask.",
        _by_multinomial: "multinomial spends a random number on every category.",
        lambda mask: (torch.rand(mask.shape) * mask).argmax(-1): "Draw a rank, not a score each.",
        _row_by_row: "Draw all the ranks at once.",
    },
)
