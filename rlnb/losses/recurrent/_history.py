"""Running a lowered network over the sequences of one batch, each step with its true history."""

from collections.abc import Callable
from typing import Any

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlnb._internals.modules import flat_weight_names
from rlnb.losses.recurrent._kernels import run_rnn
from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._sequences import Sequences, Unrolled
from rlnb.networks import Program, Values, Weights, core_of


class History:
    """Without stored states, a network reads o₀…o_T to give its outputs at o₁…o_T."""

    def __init__(
        self, sequences: Any, batch: TensorDictBase, action_key: NestedKey, ensemble: Any
    ) -> None:
        self._sequences: Sequences = sequences
        self._root, self._action_key, self._ensemble = batch, action_key, ensemble

    def now(self, program: Program) -> Program:
        return self._over(program, self._sequences.root) if program.recurrent else program

    def after(self, program: Program, following: Any, run: Callable[..., Values]) -> Values:
        """The outputs on `following`, as `run(program, data)` gives them."""
        unrolled = self._sequences.unrolled(program.owner)
        if unrolled is None:
            return run(self._over(program, self._sequences.next, "next"), following)
        joined = Values()
        for key in program.reads:
            if (later := following.get(key, None)) is not None:
                # No RNN reads the action, and the output at o₀ is dropped: any action will do.
                first = later if key == self._action_key else self._root.get(key, later)
                joined[key] = unrolled.join(first, later)
        return self._unroll(program, unrolled, joined, run, unrolled.next)[0]

    def both(self, program: Program, weights: Weights, finite_next: Callable[[], Any]) -> Any:
        """The outputs now and after from one pass, or None if two passes might differ from it."""
        unrolled = self._sequences.unrolled(program.owner) if program.recurrent else None
        if unrolled is None or not program.repeatable:
            return None
        # The backward pass covers o_T too, so a NaN there would reach every weight.
        joined, following = Values(), finite_next()
        for key in program.reads:
            first, later = self._root.get(key, None), following.get(key, None)
            if first is None or later is None or not unrolled.continuous(first, later):
                return None
            joined[key] = unrolled.join(first, later)
        picks = [unrolled.root, lambda output: unrolled.next(output.detach())]
        return self._unroll(program, unrolled, joined, lambda p, x: p(weights, x), *picks)

    def _unroll(
        self, program: Program, unrolled: Unrolled, joined: Values, run: Any, *picks: Any
    ) -> list[Values]:
        """Runs on `joined`, whose two first dimensions are made as many as the batch has."""
        dims, is_ensemble = self._root.ndim, program.owner is self._ensemble
        rows = next(iter(joined.values())).shape[:2] if joined else (0, 0)
        shape = (rows[0] * rows[1],) if dims == 1 else (*[1] * (dims - 2), *rows)
        if dims != 2:
            joined = Values({key: x.reshape(*shape, *x.shape[2:]) for key, x in joined.items()})
        values = run(self._over(program, unrolled.layout), joined)
        results = [Values() for _ in picks]
        for key in filter(values.__contains__, program.wanted):
            y = values[key].movedim(0, -1) if is_ensemble else values[key]
            y = y if dims == 2 else y.reshape(*rows, *y.shape[dims:])
            for result, pick in zip(results, picks, strict=True):
                result[key] = pick(y).movedim(-1, 0) if is_ensemble else pick(y)
        return results

    def _over(self, program: Program, layout: Layout, *under: str) -> Program:
        def rnn(module: Any, weights: Weights, x: Tensor) -> Tensor:
            core = core_of(module)
            tensors = [weights[core][name] for name in flat_weight_names(core)]
            y = run_rnn(module, tensors, x, layout, self._sequences.state(module, *under))
            # It is a transposed view, which slows the next layer. Stacking an ensemble copies it.
            return y if program.owner is self._ensemble else y.contiguous()

        return program.use_rnn(rnn)
