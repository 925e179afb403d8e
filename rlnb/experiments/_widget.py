"""What displaying results shows: a choice of metric and settings, above their plot and summary."""

from html import escape
from typing import Any

import ipywidgets as widgets

from rlnb.experiments._results import Results, default_metric
from rlnb.lab._display import html_table
from rlnb.lab._panel import Panel
from rlnb.lab._style import picture


class Browser(Panel):
    def __init__(self, results: Results) -> None:
        self._results, metrics, labels = results, results.metrics, list(results.groups)
        first = default_metric(metrics) if metrics else None
        self.metric = widgets.Dropdown(description="metric", options=metrics, value=first)
        axes = [("automatic", ""), *zip(metrics, metrics, strict=True)]
        self.x = widgets.Dropdown(description="x", options=axes)
        self.seeds = widgets.Checkbox(description="each seed")
        self.settings = widgets.SelectMultiple(
            description="settings", options=labels, value=labels, rows=min(max(len(labels), 2), 8)
        )
        choices = widgets.VBox([self.metric, self.x, self.seeds])
        super().__init__([widgets.HBox([choices, self.settings])])
        for control in (self.metric, self.x, self.seeds, self.settings):
            control.observe(self._update, "value")
        self._update()

    def _update(self, _change: Any = None) -> None:
        groups, metric = self._results.groups, self.metric.value
        chosen = Results(run for label in self.settings.value for run in groups[label])
        failures = "".join(f"<pre>{escape(str(run))}</pre>" for run in chosen.failures[:3])
        if failures:
            failures = f"<details><summary>{len(chosen.failures)} failed</summary>{failures}"
            failures = f'<div class="tex2jax_ignore mathjax_ignore">{failures}</details></div>'
        try:
            drawn = picture(chosen.plot(metric, self.x.value or None, seeds=self.seeds.value))
        except (KeyError, ValueError) as error:
            self.show(html_table([], note=error.args[0] if chosen.runs else "No runs.") + failures)
            return
        rows = [
            {
                "settings": label,
                "runs": row["runs"],
                "mean": _estimate(row, "mean"),
                "interquartile mean": _estimate(row, "iqm"),
                "": row.get("note"),
            }
            for label, row in zip(
                chosen.groups, chosen.summary(metric).to_dict("records"), strict=True
            )
        ]
        self.show(html_table(rows, f"The last {metric}, with 95% intervals") + failures, drawn)

    def __repr__(self) -> str:
        return repr(self._results)


def _estimate(row: dict[Any, Any], name: str) -> str:
    interval = f" ({row[f'{name}_low']:.4g} to {row[f'{name}_high']:.4g})"
    return f"{row[name]:.4g}{interval if row['runs'] > 1 else ''}" if row["runs"] else ""
