"""The idea: a tree of sums finds a row by its share of the total in a few steps.

A binary tree over a million rows has 20 levels, and in Python each level costs several NumPy calls.
These trees have 16 children to a node and stop at a wide top, which leaves two steps.
"""

import numpy as np

FAN_OUT = 16
WIDEST_TOP = 4096
JUST_BELOW_ONE = 1 - 2**-52


class Tree:
    """``levels[0]`` holds a value for each row. Each later level summarises the one before."""

    EMPTY: float  # the value of a row that was never set

    def __init__(self, size: int, fan_out: int = FAN_OUT, widest_top: int = WIDEST_TOP) -> None:
        self.size, self.fan_out = size, fan_out
        self.levels = []
        while size > widest_top:
            size = -(-size // fan_out)
            self.levels.append(np.full(size * fan_out, self.EMPTY))
        self.levels.append(np.full(size, self.EMPTY))

    def summarise(self, families: np.ndarray) -> np.ndarray:
        """The value of each parent, from a row of its children."""
        raise NotImplementedError

    def set(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        """Parents are computed anew, never adjusted, so that rounding errors cannot pile up."""
        self.levels[0][rows] = values
        for children, parents in zip(self.levels, self.levels[1:], strict=False):
            families, rows = children.reshape(-1, self.fan_out), rows // self.fan_out
            if len(rows) < len(families):
                parents[rows] = self.summarise(families.take(rows, axis=0))
            else:
                parents[: len(families)] = self.summarise(families)


class SumTree(Tree):
    EMPTY = 0.0

    def summarise(self, families: np.ndarray) -> np.ndarray:
        return np.einsum("ij->i", families)  # several times as fast as `sum` on short rows

    def total(self) -> float:
        return self.levels[-1].sum()

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Lay the rows end to end, each as long as its value: which lies at each fraction?"""
        ends = self.levels[-1].cumsum()
        mass = np.minimum(fractions, JUST_BELOW_ONE) * ends[-1]
        nodes = ends.searchsorted(mass, side="right")
        mass -= np.where(nodes > 0, ends[nodes - 1], 0)
        draws = np.arange(len(mass))
        for level in self.levels[-2::-1]:
            ends = level.reshape(-1, self.fan_out).take(nodes, axis=0).cumsum(axis=1)
            # Rounding may leave more mass than the family has. It must not reach an empty row.
            mass = np.minimum(mass, JUST_BELOW_ONE * ends[:, -1])
            child = (ends > mass[:, None]).argmax(axis=1)
            mass -= np.where(child > 0, ends[draws, child - 1], 0)
            nodes = nodes * self.fan_out + child
        return nodes


class MinTree(Tree):
    EMPTY = np.inf

    def summarise(self, families: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(families.T).min(axis=0)  # NumPy is fast along long rows

    def minimum(self) -> float:
        return self.levels[-1].min()
