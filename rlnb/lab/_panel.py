"""Controls with a result beneath them, of which the result outlives the kernel."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape
from typing import Any

from rlnb.lab._display import Shown, describe_error

# A widget dies with its kernel, and a saved notebook keeps only ordinary outputs. So a panel shows
# its result in both forms. The first rule hides the copy while the widget lives, and the second
# hides the error that JupyterLab puts in place of a dead widget.
_SAVED_COPY = """<style>
body:has({live}) .saved-{name} {{ display: none }}
.jp-OutputArea:has(.saved-{name}):not(:has({live})) .jupyter-widgets {{ display: none }}
</style><div class="saved-{name}">{result}
<div><i>This is the last result. Choose Run All to get the controls back.</i></div></div>"""


class Panel:
    """A column of ipywidgets above the latest result. Its `repr` is the cell's plain text."""

    def __init__(self, controls: Sequence[Any]) -> None:
        import ipywidgets as widgets

        self.caption = widgets.HTML()
        self.image = widgets.Image(format="png", layout={"max_width": "100%", "display": "none"})
        self._box = widgets.VBox([*controls, self.caption, self.image])
        self._box.add_class(f"live-{self._box.model_id}")
        self._copy: Any = None

    def show(self, html: str, picture: Shown | None = None) -> None:
        """Replace the result. `html` should name the setting, since the controls are not saved."""
        self.caption.value = html
        self.image.layout.display = None if picture else "none"
        self.image.value = picture.png if picture else b""
        if picture:
            self.image.width = picture.width
        if self._copy is not None:
            self._copy.update(self._saved_copy(), raw=True)

    def _saved_copy(self) -> dict[str, str]:
        name, result = self._box.model_id, self.caption.value
        if self.image.value:
            source = f"data:image/png;base64,{b64encode(self.image.value).decode()}"
            result += f'<img src="{source}" width="{self.image.width}" alt="A plot of the result">'
        live = f".live-{name}:not(.jupyter-widgets-disconnected)"
        return {"text/html": _SAVED_COPY.format(name=name, live=live, result=result)}

    def _ipython_display_(self) -> None:
        from IPython.display import display

        name = self._box.model_id
        view = {"model_id": name, "version_major": 2, "version_minor": 0}
        controls = {"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": view}
        display(controls, raw=True)
        self._copy = display(self._saved_copy(), raw=True, display_id=name)


class ButtonPanel(Panel):
    """A panel whose button calls `work`. Beside the button stands its progress, or its error."""

    def __init__(self, controls: Sequence[Any], label: str) -> None:
        import ipywidgets as widgets

        self.status, self._row, self._label = widgets.HTML(), widgets.HBox(), label
        self._new_button()
        super().__init__([*controls, self._row])

    def work(self) -> None:
        raise NotImplementedError

    def say(self, text: str) -> None:
        self.status.value = (
            text and f'<div class="tex2jax_ignore mathjax_ignore">{escape(text)}</div>'
        )

    def press(self) -> str:
        """Do the work. A button swallows errors, so one is shown, and its text is returned."""
        self.button.disabled, failure = True, ""
        try:
            self.work()
        except KeyboardInterrupt:
            failure = f"Interrupted. Press {self._label} to start again."
        except Exception as error:
            failure = describe_error(error)
        finally:
            self._new_button()
        self.say(failure and f"⚠ {failure}")
        return failure

    def _new_button(self) -> None:
        """The second click of a double click waits in the kernel's queue until the work is over.

        By then it belongs to a button that is no longer the panel's, and so it does nothing.
        """
        import ipywidgets as widgets

        self.button = widgets.Button(
            description=self._label, button_style="primary", layout={"flex": "none"}
        )
        self.button.on_click(lambda button: button is self.button and self.press())
        self._row.children = [self.button, self.status]
