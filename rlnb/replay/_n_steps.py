"""n-step returns that stop where their episode does.

TorchRL's `MultiStep` and `MultiStepTransform` move "next" up to n steps ahead, but leave
"terminated" behind. So a step shortly before the end bootstraps from the terminal state.
"""

from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl import data as torchrl_data
from torchrl import envs

from rlnb._internals.replay import look_ahead
from rlnb.boundaries import IDS, beside, cut_flags, id_changes, jumps
from rlnb.versions import untried


def _cut(steps: TensorDictBase, done_key: Any, cuts: Tensor | None) -> TensorDictBase:
    """A shallow copy of `steps`, in which each step in `cuts` is done, as at a time limit."""
    keys = SimpleNamespace(done=done_key, terminated=beside(done_key, "terminated"))
    steps = steps.copy()
    following, truncated_key = steps.get("next"), beside(done_key, "truncated")
    was_done = following.get(done_key)
    following.update(cut_flags(following, keys, cuts))
    if (truncated := following.get(truncated_key, None)) is not None:
        following.set(truncated_key, truncated | (following.get(done_key) != was_done))
    return steps


def _n_step_rows(options: Any, steps: TensorDictBase) -> TensorDictBase:
    """The flags "done" and "truncated" stay with their own step, since slices end at them."""
    moving = "terminated", beside(options.done_key, "terminated")
    return look_ahead(options, steps, [key for key in options.done_keys if key not in moving])


class MultiStep(torchrl_data.MultiStep):
    """What TorchRL's `MultiStep` becomes in rlnb's collector or buffer."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        is_padded = self.mask_key in tensordict  # each row is then one episode
        cuts = None if is_padded else id_changes(tensordict, -1)
        return _n_step_rows(self, _cut(tensordict, self.done_key, cuts))


class MultiStepTransform(envs.MultiStepTransform):
    """What TorchRL's becomes in rlnb's buffer. Its state dict holds the steps that wait."""

    _buffer: TensorDictBase | None  # the newest n steps, whose windows are not complete yet
    _was_loaded = False

    def _inv_call(self, steps: TensorDictBase) -> TensorDictBase | None:
        self._validate()
        waiting, cuts = self._buffer, None
        if waiting is not None:
            steps = torch.cat([waiting, _cut(steps, self.done_key, None)], -1)
            # A batch may have been lost on its way here, or come from a new collector or rollout.
            if steps.shape[-1] > (count := waiting.shape[-1]):
                cuts = torch.zeros(steps.shape, dtype=torch.bool, device="cpu")
                in_time = steps.permute(steps.ndim - 1, *range(steps.ndim - 1))
                cuts[..., count - 1] = jumps(in_time, count - 1, self._was_loaded)
                if cuts.any() and id_changes(steps, -1) is not None:
                    # Slices end where the id changes, and a new collector may use the same.
                    ids = steps[IDS]
                    is_cut = cuts[..., count - 1, None].to(ids.device)
                    is_reused = is_cut & (ids[..., :count] == ids[..., count, None])
                    ids[..., :count][is_reused] = ids.max() + 1
        if (changes := id_changes(steps, -1)) is not None:
            cuts = changes if cuts is None else changes | cuts.to(changes.device)
        steps = _cut(steps, self.done_key, cuts)
        rows = _n_step_rows(self, steps) if steps.shape[-1] > self.n_steps else None
        # A copy, since a collector may write its next batch into the same memory.
        self._buffer, self._was_loaded = steps[..., -self.n_steps :].clone(), False
        return None if rows is None else rows[..., : -self.n_steps]

    def forget(self) -> None:
        self._buffer = None

    def get_extra_state(self) -> dict[str, Any]:
        if self._buffer is None:
            return {}
        return {"entries": self._buffer.to_dict(), "shape": list(self._buffer.shape)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._buffer = TensorDict(state["entries"], state["shape"]).clone() if state else None
        self._was_loaded = True

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        state.setdefault(f"{prefix}_extra_state", {})  # TorchRL saves none
        super()._load_from_state_dict(state, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_was_loaded": True})


_MENDED: dict[type, Any] = {
    torchrl_data.MultiStep: MultiStep,
    envs.MultiStepTransform: MultiStepTransform,
}


def mend_n_steps(thing: Any) -> list[MultiStepTransform]:
    """Convert TorchRL's two classes in place, wherever in `thing`. Returns the transforms."""
    parts = list(thing.modules()) if isinstance(thing, nn.Module) and not untried() else []
    for part in parts:
        if type(part) in _MENDED:
            part.__class__ = _MENDED[type(part)]
    return [part for part in parts if isinstance(part, MultiStepTransform)]
