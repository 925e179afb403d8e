"""`explore`: a comparison with controls. It uses only what ipywidgets 7.7 has, as Colab does."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from html import escape
from typing import Any

from rlnb.lab._agreement import Check
from rlnb.lab._comparison import Baseline, Comparison, compare, comparison_html, findings
from rlnb.lab._display import describe_error
from rlnb.lab._memory import AllocationGuard, require_memory
from rlnb.lab._panel import Panel
from rlnb.lab._style import picture
from rlnb.lab._sweeps import MakeCandidates, as_grid, describe_setting


class Explorer(Panel):
    """A slider for each parameter, a Measure button, and the latest result."""

    def __init__(
        self, measure: Callable[[dict[str, Any]], Comparison], grid: dict[str, list[Any]]
    ) -> None:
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
        self.button = widgets.Button(description="Measure", button_style="primary")
        self.button.on_click(lambda _: self.measure())
        self.status = widgets.HTML()
        self._outcome = ""
        super().__init__([*self.controls.values(), widgets.HBox([self.button, self.status])])
        self.measure()

    def measure(self) -> None:
        """Measure at the current setting of the controls. Errors appear beside the button."""
        self.button.disabled = True
        self.status.value = "Measuring…"
        self.comparison = None
        try:
            comparison = self._measure({name: c.value for name, c in self.controls.items()})
            plot = picture(comparison.plot())
        except KeyboardInterrupt:
            self._show_failure("Interrupted. Press Measure to try again.")
        except Exception as error:
            self._show_failure(describe_error(error))
        else:
            self.comparison, self._outcome = comparison, findings(comparison)
            self.status.value = ""
            self.show(comparison_html(comparison), plot)
        finally:
            self.button.disabled = False
        gc.collect()  # figures and modules hold cycles, which would pile up between presses

    def _show_failure(self, message: str) -> None:
        # The last result is removed, so that it cannot be read as that of the new setting.
        self._outcome = message
        self.show("")
        self.status.value = f'<div class="tex2jax_ignore mathjax_ignore">⚠ {escape(message)}</div>'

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

    def measure(setting: dict[str, Any]) -> Comparison:
        if memory is not None:
            require_memory(memory(**setting))
        with AllocationGuard():
            candidates = make_candidates(**setting)
        return run(candidates, title=": ".join(filter(None, [title, describe_setting(setting)])))

    return Explorer(measure, grid)
