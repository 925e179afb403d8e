"""`explain`: which path an object takes, and why. Each package registers its own types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import singledispatch
from html import escape
from typing import Any

__all__ = ["Explanation", "Reason", "explain"]


class Reason(str):
    """One thing that keeps an object off the fast path. It reads as text, and has three parts."""

    where: str  # a layer, an option, or a file and line
    cause: str
    cure: str

    def __new__(cls, where: str, cause: str, cure: str = "") -> "Reason":
        reason = super().__new__(cls, f"{where}: {cause} {cure}".strip())
        reason.where, reason.cause, reason.cure = where, cause, cure
        return reason

    def __getnewargs__(self) -> tuple[str, str, str]:  # type: ignore[override]
        return self.where, self.cause, self.cure


@dataclass(frozen=True, repr=False)
class Explanation:
    """Whether `subject` takes the fast path, the `reasons` if it does not, and other `facts`."""

    subject: str
    fast: bool
    reasons: tuple[Reason, ...] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    but: str = ""  # what is slow in spite of the fast path

    @property
    def _headline(self) -> str:
        if not self.fast:
            return f"{self.subject} takes the general path."
        return f"{self.subject} takes the fast path{self.but and f', but {self.but}'}."

    def __repr__(self) -> str:
        facts = [f"  {name}: {value}" for name, value in self.facts.items()]
        return "\n".join([self._headline, *facts, *(f"- {reason}" for reason in self.reasons)])

    def _repr_html_(self) -> str:
        html = f"<p><b>{escape(self._headline)}</b></p>"
        if self.facts:
            html += f"<table>{_row('th', *self.facts)}{_row('td', *self.facts.values())}</table>"
        if self.reasons:
            rows = "".join(_row("td", each.where, each.cause, each.cure) for each in self.reasons)
            html += f"<table>{_row('th', 'where', 'cause', 'cure')}{rows}</table>"
        return html


def _row(tag: str, *cells: Any) -> str:
    html = (f'<{tag} style="text-align:left">{escape(str(cell))}</{tag}>' for cell in cells)
    return f"<tr>{''.join(html)}</tr>"


@singledispatch
def explain(thing: Any, *example: Any) -> Explanation:
    """Say whether `thing` takes rlnb's fast path, what stands in the way, and what would cure it.

    Args:
        thing: A loss, policy, env, collector, replay buffer, GAE, captured function, captured
            trainer or stack.
        example: What `thing` would be called with, where the path depends on it: a loss's batch.
    """
    raise TypeError(
        "explain takes a loss, policy, env, collector, replay buffer, GAE, captured function, "
        f"captured trainer or stack; got {type(thing).__name__}. To explain a function, pass it "
        "through rlnb.capture first."
    )
