"""The results of a benchmark run, as JSON and as a table."""

import json
from collections.abc import Iterable
from datetime import date
from pathlib import Path
from typing import Any

from rlnb.lab._benchmarks import Benchmark
from rlnb.lab._display import describe_error, format_ratio, format_seconds, text_table
from rlnb.lab._machine import describe_machine, summarise_machine, using_threads

FORMAT = 1

Report = dict[str, Any]


def run_benchmarks(benchmarks: Iterable[Benchmark], seconds: float | None = None) -> Report:
    """Measure each benchmark. One that fails is recorded as such, and the others still run."""
    entries = []
    for benchmark in benchmarks:
        entry: dict[str, Any] = {
            "name": benchmark.name,
            "title": benchmark.title,
            "device": benchmark.device,
            "target": None,  # a key of format 1, which no row sets
        }
        try:
            comparison = benchmark.run(seconds)
        except Exception as error:
            entry |= {"baseline": None, "rows": [], "error": describe_error(error)}
        else:
            needed = {"rlnb", comparison.baseline} & comparison.errors.keys()
            failure = "; ".join(f"{name} {comparison.verdict(name)}" for name in sorted(needed))
            entry |= {
                "baseline": comparison.baseline,
                "rows": comparison.rows(),
                "error": failure or None,
            }
        entries.append(entry)
    with using_threads(1):
        machine = describe_machine()
    return {"format": FORMAT, "date": str(date.today()), "machine": machine, "benchmarks": entries}


def load_report(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}). Write one with `bench --json`.") from None
    if not isinstance(report, dict) or not {"format", "machine", "benchmarks"} <= report.keys():
        raise ValueError(f"{path} is not a benchmark report. Write one with `bench --json`.")
    if report["format"] != FORMAT:
        raise ValueError(f"{path} has format {report['format']!r}. Upgrade rlnb to read it.")
    return report


def report_table(report: Report) -> str:
    rows = [summarise(entry) for entry in report["benchmarks"]]
    errors = [f"{e['name']} failed: {e['error']}" for e in report["benchmarks"] if e["error"]]
    return "\n\n".join([text_table(rows), summarise_machine(report["machine"]), *errors])


def summarise(entry: dict[str, Any]) -> dict[str, str]:
    cells = {"name": entry["name"], "workload": entry["title"]}
    if entry["error"]:
        blank = dict.fromkeys(["baseline", "rlnb", "speed-up", "others"], "")
        return cells | blank | {"speed-up": "failed"}
    rows = {row["candidate"]: row for row in entry["rows"]}
    own, baseline = rows.pop("rlnb"), rows.pop(entry["baseline"])
    speedup = format_ratio(own["speedup"])
    if own["high"]:
        speedup += f" ({format_ratio(own['low'])[:-1]}–{format_ratio(own['high'])[:-1]})"
    if own["verdict"] != "faster":
        speedup += f", {own['verdict']}"
    return cells | {
        "baseline": f"{entry['baseline']} {format_seconds(baseline['seconds'])}",
        "rlnb": format_seconds(own["seconds"]),
        "speed-up": speedup,
        "others": ", ".join(
            f"{name} {format_ratio(row['speedup']) if row['speedup'] else 'raised'}"
            for name, row in rows.items()
        ),
    }
