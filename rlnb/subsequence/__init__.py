"""The part of a ``TensorDictSequential`` that leads from some keys to others.

The keys that modules declare make a dataflow graph. A forward pass over it finds what can be
computed, and a backward pass finds what is needed.
"""

from rlnb.subsequence._graph import subsequence_graph
from rlnb.subsequence._selecting import select_subsequence

__all__ = ["select_subsequence", "subsequence_graph"]
