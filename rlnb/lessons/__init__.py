"""What each lesson shares with the benchmarks: its naive baseline, workloads and exercises.

This is course material. It changes with the lessons, and is not part of the stable API.
"""

from importlib import import_module
from typing import Any

_LESSONS = (
    "measuring",
    "targets",
    "specs",
    "mdp",
    "subsequence",
    "batching",
    "losses",
    "recurrent",
    "rollouts",
    "whole_loop",
    "recording",
    "replay",
    "advantages",
    "case_study",
)

__all__: list[str] = []


def gather(list_name: str) -> list[Any]:
    """The "BENCHMARKS" or "EXERCISES" of every lesson, in the order of the course."""
    modules = [import_module(f"{__name__}.{lesson}") for lesson in _LESSONS]
    return [entry for module in modules for entry in getattr(module, list_name, ())]
