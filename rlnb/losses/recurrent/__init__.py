"""Recurrent networks in a loss: fused kernels across resets, and targets with the right history.

`_layout` finds the sequences in a batch and arranges them in rectangles. `_kernels` runs an RNN
over those. `_readers` works out what each RNN of a network reads, and `_checks` whether a batch is
made of sequences at all. `Recurrence` joins them: `_sequences` serves code that works on plain
tensors, and `_session` serves TorchRL's own loss code.
"""

from rlnb.losses.recurrent._kernels import fusable, run_rnn, weight_names
from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._recurrence import Recurrence
from rlnb.losses.recurrent._sequences import Sequences, Unrolled

__all__ = ["Layout", "Recurrence", "Sequences", "Unrolled", "fusable", "run_rnn", "weight_names"]
