"""Mapping a function over one dimension of tensors and TensorDicts.

``vmap`` calls the function once, with the dimension hidden. ``loop_map`` calls it once for each
row. They take the same dimensions and give the same values.
"""

from rlnb.batching._loop_map import loop_map
from rlnb.batching._vmap import vmap

__all__ = ["loop_map", "vmap"]
