"""Rendering figures. This module imports matplotlib, so import it only when drawing."""

from io import BytesIO
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

_DOTS_PER_INCH = 150
_SCREEN_PIXELS_PER_INCH = 100


def render(figure: Figure) -> tuple[bytes, int]:
    """Return a PNG, and the width in pixels at which to show it."""
    full, small = BytesIO(), BytesIO()
    # An opaque background keeps black labels readable in a dark theme.
    figure.savefig(full, format="png", dpi=_DOTS_PER_INCH, facecolor="white")
    # A palette cuts the size of a stored notebook to about a third.
    image = Image.open(full).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    image.save(small, format="png", optimize=True)
    return small.getvalue(), round(figure.get_figwidth() * _SCREEN_PIXELS_PER_INCH)


class Canvas(Figure):
    """A figure that shows in a notebook even if pyplot was never imported."""

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        png, width = render(self)
        return png, {"width": width}
