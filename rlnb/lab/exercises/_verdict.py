"""What a reader sees after checking an answer."""

import re
from dataclasses import dataclass
from html import escape

from rlnb.lab._comparison import Comparison, comparison_html

# A failing case can have long lines. They scroll, since Jupyter would break them inside a word.
_CODE = '<pre style="white-space:pre;overflow-x:auto;margin:.4em 0">{}</pre>'


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


@dataclass(frozen=True, repr=False)
class Verdict:
    passed: bool
    summary: str
    details: str  # what is wrong, then the case that shows it
    solution: str
    hint: str = ""  # if the answer behaves like a known mistake
    race: Comparison | None = None

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        mark = "✔" if self.passed else "✘" if self.details else "✎"
        reason, _, case = self.details.partition("\n\n")
        parts = [
            f"<b>{mark} {escape(self.summary)}</b>",
            f"<div>{_prose(reason)}</div>" if reason else "",
            f"<div><b>Hint.</b> {_prose(self.hint)}</div>" if self.hint else "",
            _CODE.format(escape(case)) if case else "",
            comparison_html(self.race) if self.race else "",
            '<details><summary style="cursor:pointer">Show a solution</summary>',
            f"{_CODE.format(escape(self.solution))}</details>",
        ]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
