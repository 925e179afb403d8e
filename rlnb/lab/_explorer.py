"""`explore`: a comparison with controls. It uses only what ipywidgets 7.7 has, as Colab does."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from rlnb.lab._agreement import Check
from rlnb.lab._comparison import Baseline, Comparison, compare, comparison_html, findings
from rlnb.lab._memory import AllocationGuard, require_memory
from rlnb.lab._panel import ButtonPanel
from rlnb.lab._style import picture
from rlnb.lab._sweeps import MakeCandidates, as_grid, describe_setting


class Explorer(ButtonPanel):
    """A slider for each parameter, a Measure button, and the latest result."""

    def __init__(self, measure: Callable[..., Comparison], grid: dict[str, list[Any]]) -> None:
        import ipywidgets as widgets

        self._measure = measure
        self.comparison: Comparison | None = None
        self.controls = {
            name: widgets.SelectionSlider(
                options=[(str(value), value) for value in values],
                description=name.replace("_", " "),
                style={"description_width": "9em"},
                layout={"width": "32em", "max_width": "95%"},
            )
            for name, values in grid.items()
        }
        self._outcome, self._last_news = "", 0.0
        super().__init__([*self.controls.values()], "Measure")
        self.press()

    def measure(self) -> None:
        """Measure at the current setting of the controls. Errors appear beside the button."""
        self.press()

    def work(self) -> None:
        self.comparison, self._last_news = None, perf_counter()
        self.say("Building the workload…")
        comparison = self._measure({n: c.value for n, c in self.controls.items()}, self._progress)
        self.show(comparison_html(comparison), picture(comparison.plot()))
        self.comparison, self._outcome = comparison, findings(comparison)

    def press(self) -> str:
        if failure := super().press():
            # The last result is removed, so that it cannot be read as that of the new setting.
            self._outcome = failure
            self.show("")
        gc.collect()  # figures and modules hold cycles, which would pile up between presses
        return failure

    def _progress(self, news: str) -> None:
        # Sending a message wakes other threads, which would disturb a quick measurement.
        if perf_counter() - self._last_news > 0.5:
            self.say(news)
            self._last_news = perf_counter()

    def __repr__(self) -> str:
        return f"Explorer of {', '.join(self.controls)}. {self._outcome}"


def explore(
    make_candidates: MakeCandidates,
    /,
    *,
    baseline: Baseline = None,
    check: bool | Check = True,
    seconds: float = 0.6,
    rounds: int | None = None,
    threads: int | None = None,
    memory: Callable[..., float] | None = None,
    title: str = "",
    **parameters: Iterable[Any],
) -> Explorer:
    """Like `sweep`, but the reader picks each setting. The first values are measured at once.

    A setting is refused if `make_candidates` asks for a tensor that does not fit in memory.
    For what the calls themselves allocate, pass `memory(**setting)`, an estimate in bytes.
    """
    if not isinstance(title, str):  # a workload's own parameter of that name
        parameters, title = {"title": title, **parameters}, ""
    grid = as_grid(make_candidates, parameters)
    run = partial(
        compare, baseline=baseline, check=check, seconds=seconds, rounds=rounds, threads=threads
    )

    def measure(setting: dict[str, Any], progress: Callable[[str], None]) -> Comparison:
        if memory is not None:
            require_memory(memory(**setting))
        with AllocationGuard():
            candidates = make_candidates(**setting)
        caption = ": ".join(filter(None, [title, describe_setting(setting)]))
        return run(candidates, title=caption, progress=progress)

    return Explorer(measure, grid)
