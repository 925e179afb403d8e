"""Notebook output: tables, source code and progress.

Everything shown here has a plain-text form that is the same on every machine, which is what
`pytest --nbval` compares. Numbers that vary appear only in HTML and pictures.
"""

import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True, repr=False)
class Shown:
    """One cell output, with `text` as its plain form."""

    text: str
    html: str | None = None
    markdown: str | None = None
    png: bytes | None = None
    width: int | None = None

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str | None:
        return self.html

    def _repr_markdown_(self) -> str | None:
        return self.markdown

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]] | None:
        return (self.png, {"width": self.width}) if self.png else None


def table(rows: Sequence[Mapping[str, Any]], title: str = "") -> Shown:
    """Show dicts as the rows of a table."""
    return Shown(f"Table: {title}" if title else "Table", html=html_table(rows, title))


def html_table(rows: Sequence[Mapping[str, Any]], title: str = "", note: str = "") -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [[_format_cell(row.get(column)) for column in columns] for row in rows]
    is_numeric = [
        all(row[i].lstrip("+-−")[:1].isdigit() for row in cells if row[i])
        for i in range(len(columns))
    ]

    def line(tag: str, texts: Sequence[Any]) -> str:
        return "".join(
            f'<{tag} style="text-align:{"right" if right else "left"};padding:.3em .8em">'
            f"{_breakable(str(text))}</{tag}>"
            for text, right in zip(texts, is_numeric, strict=True)
        )

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in cells)
    parts = [
        f"<div><b>{escape(title)}</b></div>" if title else "",
        '<table style="margin:.3em 0;table-layout:auto;line-height:1.3">',
        f"<thead><tr>{line('th', columns)}</tr></thead><tbody>{body}</tbody></table>",
        f'<div style="font-size:85%;opacity:.75">{escape(note)}</div>' if note else "",
    ]
    # The classes stop Jupyter from reading text between two dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _breakable(text: str) -> str:
    """As HTML. A long line of code may wrap after a bracket, so that its table fits the page."""
    html = escape(text)
    return html.replace("\n", "<br>").replace("(", "(<wbr>") if "\n" in text else html


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    """A table that reads in a terminal, and is Markdown too."""
    widths = {column: max(len(column), *(len(row[column]) for row in rows)) for column in rows[0]}
    heading = {column: column for column in widths}
    rule = {column: "-" * width for column, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row[column].ljust(width) for column, width in widths.items()) + " |"
        for row in (heading, rule, *rows)
    )


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)


def format_seconds(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def format_ratio(ratio: float) -> str:
    decimals = 0 if ratio >= 100 else 1 if ratio >= 10 else 2 if ratio >= 0.1 else 3
    return f"{ratio:.{decimals}f}×"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {textwrap.shorten(str(error), 400, placeholder=' …')}"


def source_text(definition: Any) -> str:
    return textwrap.dedent(inspect.getsource(definition)).rstrip()


def source(*definitions: Any) -> Shown:
    """Show the source of functions, classes or modules, read from the installed package."""
    code = "\n\n\n".join(map(source_text, definitions))
    names = ", ".join(getattr(d, "__qualname__", d.__name__) for d in definitions)
    # In a narrow window Jupyter breaks lines inside words. A box this wide scrolls instead.
    width = round(0.6 * max(map(len, code.splitlines()))) + 5
    box = f'<div style="overflow-x:auto;font-size:88%"><div style="min-width:{width}em">'
    return Shown(
        f"Source of {names}", markdown=f"{box}\n\n````python\n{code}\n````\n\n</div></div>"
    )


def with_progress(items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items, under a progress bar if this is a notebook. The bar leaves no trace."""
    from IPython import get_ipython
    from IPython.display import display

    if get_ipython() is None:
        yield from items
        return
    blank = Shown("Progress", html="<span></span>")
    handle = display(blank, display_id=True)
    try:
        for done, item in enumerate(items):
            bar = f'<progress value="{done}" max="{len(items)}"></progress>'
            handle.update(Shown(blank.text, html=f"{bar} measuring {done + 1} of {len(items)}"))
            yield item
    finally:
        handle.update(blank)
