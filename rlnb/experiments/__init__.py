"""Many runs of one function: seeded, kept, resumed, and read with intervals.

pandas, SciPy, joblib and matplotlib are loaded on first use.
"""

from rlnb.experiments._episodes import EpisodeReturns, evaluate
from rlnb.experiments._experiment import Interrupted, experiment
from rlnb.experiments._folder import CodeChanged
from rlnb.experiments._results import Results
from rlnb.experiments._run import Run
from rlnb.experiments._stacks import stack

__all__ = [
    "CodeChanged",
    "EpisodeReturns",
    "Interrupted",
    "Results",
    "Run",
    "evaluate",
    "experiment",
    "stack",
]
