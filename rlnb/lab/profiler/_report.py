"""A profile as text, as HTML and as a chart."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlnb.lab._display import format_ratio, format_seconds, html_table
from rlnb.lab._style import figure, literal
from rlnb.lab.profiler._cells import cell_number, is_cell
from rlnb.lab.profiler._edits import Edit

if TYPE_CHECKING:
    from rlnb.lab.profiler._profile import Profile

_FEWEST_SAMPLES = 200

# The phases fall into two groups, and neither colour is a contender's.
_GROUPS = {
    "acting": ("#56B4E9", ("env", "wrapper", "policy", "collection")),
    "learning": (
        "#D55E00",
        ("replay buffer", "loss layers", "loss overhead", "backward", "optimizer", "target update"),
    ),
}


def notes(profile: "Profile") -> list[str]:
    found = [
        f"{profile.samples:,} samples in {format_seconds(profile.total)}; "
        f"reading them took {profile.overhead:.1%} of that time."
    ]
    if profile.samples < _FEWEST_SAMPLES:
        found.append("That is too few samples to trust: profile a longer run.")
    if profile.method == "thread":
        found.append(
            "A second thread took the samples, as the alarm signal was not available. "
            "It favours tensor operations over the Python code between them."
        )
    if profile.gc_pause:
        found.append(
            f"Full garbage collections took {format_seconds(profile.gc_pause)}, which counts as "
            '"other" outside a span.'
        )
    if profile.gpu_wait:
        found.append(
            f"The profiler waited {format_seconds(profile.gpu_wait)} for queued GPU work. A "
            "kernel is charged to the phase that waits for it, which may follow the one that "
            "launched it: put a span around a call to charge it with all of its own."
        )
    if profile.other_processes:
        found.append(
            "Other processes were running. Their work is not seen here, only this process's "
            "wait for it."
        )
    return found


def _phase_rows(profile: "Profile") -> list[dict[str, str]]:
    seconds, samples = profile.seconds, max(profile.samples, 1)
    return [
        {
            "phase": name,
            "time": format_seconds(seconds[name]) if seconds[name] else "0",
            "share": f"{share:.1%}",
            "95% margin": f"{1.96 * math.sqrt(abs(share * (1 - share)) / samples):.1%}",
        }
        for name, share in profile.shares.items()
    ]


def _advice_rows(profile: "Profile") -> list[dict[str, str]]:
    """One row for each line to change. The first of a technique's rows has its figures."""
    rows: list[dict[str, str]] = []
    shown: set[Edit] = set()
    for advice in profile.advice.values():
        figures = {
            "technique": advice.technique,
            "share": f"{advice.share:.1%}",
            "expect": format_ratio(advice.expected),
            "ceiling": format_ratio(advice.ceiling),
        }
        edits = advice.edits or [Edit(advice.file, advice.line, advice.source, advice.change)]
        first, *others = edits
        for edit in [first, *(e for e in others if e not in shown)]:  # One import serves all.
            shown.add(edit)
            rows.append(
                {**figures, "at": _place(edit), "now": edit.source, "change to": _change(edit)}
            )
            figures = dict.fromkeys(figures, "")
    return rows


def _place(edit: Edit) -> str:
    if not is_cell(edit.file):
        return f"{Path(edit.file).name}:{edit.line}"
    number = cell_number(edit.file)
    return f"{f'cell [{number}]' if number else 'a cell'}, line {edit.line}"


def _change(edit: Edit) -> str:
    match edit.change.split("\n"):
        case [added, edit.source]:
            return f"{added} (on a line above)"
        case [edit.source, added]:
            return f"{added} (on a line below)"
    return edit.change


def _general_path_rows(profile: "Profile") -> list[dict[str, str]]:
    return [
        {"object": explanation.subject, "share": f"{share:.1%}", "why": reason}
        for share, explanation in profile.general_paths
        for reason in explanation.reasons
    ]


def text(profile: "Profile") -> str:
    lines = [
        "{phase:<16}{time:>10}{share:>8} ± {95% margin}".format_map(row)
        for row in _phase_rows(profile)
    ]
    for row in _advice_rows(profile):
        if row["technique"]:
            gains = "{technique} touches {share}: expect {expect}, at most {ceiling}"
            lines.append(gains.format_map(row))
        lines.append("    at {at}  {now}\n    change to {change to}".format_map(row))
    lines += [
        "{object} takes {share} on its general path\n    {why}".format_map(row)
        for row in _general_path_rows(profile)
    ]
    return "\n".join([*lines, *notes(profile)])


def html(profile: "Profile") -> str:
    page = html_table(_phase_rows(profile), "Where the time went", " ".join(notes(profile)))
    if advice := _advice_rows(profile):
        note = (
            "Both figures are gains of the whole loop from that change alone. The first is an "
            "estimate from the technique's usual speed-up; the ceiling is the gain if all that it "
            "touches took no time. Gains overlap, so profile again after each change."
        )
        for row in advice:  # Side by side, two lines of code would not fit a laptop's window.
            row["now → change to"] = f"{row.pop('now')}\n→ {row.pop('change to')}"
        page += "<br>" + html_table(advice, "What each technique could gain", note)
    if general := _general_path_rows(profile):
        page += "<br>" + html_table(general, "What keeps rlnb's objects off their fast path")
    return page


def plot(profile: "Profile") -> Any:
    shares = profile.shares
    canvas, axes = figure(height=0.9 + 0.22 * len(shares))
    percents = [100 * share for share in shares.values()]
    bars = axes.barh(range(len(shares)), percents, color="#999999")
    for group, (colour, phases) in _GROUPS.items():
        members = [bar for bar, name in zip(bars, shares, strict=True) if name in phases]
        for bar in members:
            bar.set_color(colour)
        members[0].set_label(group)
    axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(shares)), [literal(name) for name in shares])
    axes.set(xlabel="share of wall time (%)", xlim=(0, 1.1 * max(percents)))
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    axes.legend(frameon=False, fontsize=9, loc="best")
    return canvas
