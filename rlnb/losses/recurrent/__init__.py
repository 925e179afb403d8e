"""Recurrent networks in a loss: fused kernels across resets, and targets with the right history.

`_layout` finds the sequences in a batch and arranges them in rectangles. `_kernels` runs an RNN
over those. `_readers` works out what each RNN of a network reads, and `_checks` whether a batch is
made of sequences at all. `Recurrence` joins them: `_sequences` and `_history` serve the fast
path, and `_session` serves TorchRL's own loss code.
"""

from rlnb.losses.recurrent._history import History
from rlnb.losses.recurrent._kernels import run_rnn, weight_names
from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._recurrence import Recurrence
from rlnb.losses.recurrent._sequences import Sequences, Unrolled
from rlnb.networks import fusable

__all__ = [
    "History",
    "Layout",
    "Recurrence",
    "Sequences",
    "Unrolled",
    "fusable",
    "run_rnn",
    "weight_names",
]
