"""The fastest loop: a step that always works in the same memory.

One step has been recorded. Its inputs, its action and its outcome still lie where that step left
them, and `step()` computes them anew in those same places. So no TensorDict is built, no key is
looked up and no tensor is made. What remains is to copy each value into the batch, whose memory
was laid out beforehand, and to make this step's outcome the next step's input.

Every array here is a NumPy view of a tensor, because a small copy costs NumPy a fifth of what it
costs torch.
"""

from collections.abc import Callable

from numpy import count_nonzero, ndarray


def replay_steps(
    step: Callable[[], bool],
    row: list[tuple[ndarray, ndarray]],  # each value of a step, and its column in the batch
    carried: list[tuple[ndarray, ndarray]],  # each input, and the column of its next value
    flags: list[ndarray],
    start: int,
    stop: int,
) -> int:
    """Fill the batch from time `start`, until it is full or an episode ends. Say how far it is."""
    for t in range(start, stop):
        if not step():  # the recording does not hold for this step
            return t
        for value, column in row:
            column[t] = value
        for value, column in carried:
            value[...] = column[t]
        if any(map(count_nonzero, flags)):
            return t + 1
    return stop
