"""Learning curves that grow on the page while the agents train."""

from collections.abc import Collection
from dataclasses import replace
from html import escape
from time import perf_counter

from rlnb import lab
from rlnb.lessons.whole_loop._figures import plot_curves
from rlnb.lessons.whole_loop._learning import CONTENDERS, Curve, learn
from rlnb.lessons.whole_loop._tasks import Task

_DRAWING_SHARE = 0.1  # of the wall time, at most
_LENGTHS = {"short": None, "full": 1, "three times as long": 3}  # in units of `Task.frames`


class LiveCurves(lab.Panel):
    """Trains each task with each library. Its controls start another run, or a longer one."""

    def __init__(self, tasks: Collection[Task]) -> None:
        import ipywidgets as widgets

        self.tasks = list(tasks)
        self.curves: list[Curve] = []
        self.length = widgets.Dropdown(options=list(_LENGTHS), description="length")
        self.seed = widgets.BoundedIntText(0, min=0, max=999, description="seed")
        self.button = widgets.Button(description="Train", button_style="primary")
        self.button.on_click(lambda _: self._press())
        self.status = widgets.HTML()
        self._setting = "Not trained yet."
        super().__init__([widgets.HBox([self.length, self.seed, self.button]), self.status])
        self._draw()

    def train(self) -> None:
        """Train at the setting of the controls, and redraw the picture along the way."""
        self.button.disabled, self.curves, next_drawing = True, [], 0.0
        seed, times = self.seed.value, _LENGTHS[self.length.value]
        self._setting = f"Runs from seed {seed}; length: {self.length.value}."
        try:
            for task in self.tasks:
                run = replace(task, frames=times * task.frames if times else task.short_frames)
                for contender in CONTENDERS:
                    self.status.value = escape(f"Training {task.title} with {contender}…")
                    earlier = self.curves
                    for curve in learn(run, contender, seed, 20 if times else 7):
                        self.curves = [*earlier, curve]
                        if (started := perf_counter()) >= next_drawing:
                            self._draw()
                            next_drawing = started + (perf_counter() - started) / _DRAWING_SHARE
        except BaseException:
            self._setting += " Stopped early."
            raise
        finally:
            self.button.disabled, self.status.value = False, ""
            self._draw()

    def _press(self) -> None:
        # A button swallows exceptions, so they have to be shown beside it.
        try:
            self.train()
        except KeyboardInterrupt:
            self.status.value = "Interrupted. Press Train to start again."
        except Exception as error:
            self.status.value = escape(f"⚠ {type(error).__name__}: {error}")

    def _draw(self) -> None:
        picture = lab.picture(plot_curves(self.curves, self.tasks, ["seconds"]))
        self.show(escape(self._setting), picture)

    def __repr__(self) -> str:
        return "Live learning curves"
