"""Measuring and showing. The lab knows no technique, and loads plotting libraries on first use."""

from rlnb.lab._agreement import Disagreement
from rlnb.lab._benchmarks import Benchmark
from rlnb.lab._comparison import Comparison, compare
from rlnb.lab._counting import count
from rlnb.lab._diagrams import draw_graph, draw_sharing
from rlnb.lab._display import source, table
from rlnb.lab._explorer import explore
from rlnb.lab._machine import start
from rlnb.lab._panel import ButtonPanel, Panel
from rlnb.lab._style import colour, figure, picture
from rlnb.lab._sweeps import Sweep, sweep
from rlnb.lab._timing import Candidate
from rlnb.lab.exercises import Draw, Exercise, Work, at_most, calls, no_loop, without

__all__ = [
    "Benchmark",
    "ButtonPanel",
    "Candidate",
    "Comparison",
    "Disagreement",
    "Draw",
    "Exercise",
    "Panel",
    "Sweep",
    "Work",
    "at_most",
    "calls",
    "colour",
    "compare",
    "count",
    "draw_graph",
    "draw_sharing",
    "explore",
    "figure",
    "no_loop",
    "picture",
    "source",
    "start",
    "sweep",
    "table",
    "without",
]
