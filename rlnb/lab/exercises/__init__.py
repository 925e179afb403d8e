"""Exercises that check a reader's function: its results, its gradients and its work."""

from rlnb.lab.exercises._arguments import settings
from rlnb.lab.exercises._exercise import Exercise
from rlnb.lab.exercises._inputs import Draw
from rlnb.lab.exercises._rules import Rule, at_most, calls, no_loop, without
from rlnb.lab.exercises._verdict import Verdict
from rlnb.lab.exercises._work import Work, counting_python

__all__ = [
    "Draw",
    "Exercise",
    "Rule",
    "Verdict",
    "Work",
    "at_most",
    "calls",
    "counting_python",
    "no_loop",
    "settings",
    "without",
]
