"""Saying why tapes that were recorded are not replayed."""

from typing import Any

from rlnb.recording.guards.kinds import Entry, Guard, Namespace
from rlnb.recording.obstacles import Line, Obstacle
from rlnb.recording.signature import Arguments

KERNEL_RAISES = Obstacle("A kernel keeps raising an error.", "Mend that error first.")
INPUTS_DIFFER = Obstacle(
    "The memory that its arguments share, or the shape of a tensor that it keeps, keeps changing.",
    "Pass clones, and keep shapes the same.",
)


def changed_entries(guard: Guard) -> list[Any]:
    """A broken guard, or one Entry for each key at which a namespace has changed."""
    return list(map(guard.entry, guard.changed())) if isinstance(guard, Namespace) else [guard]


def keeps_changing(guard: Guard) -> Obstacle:
    name, line, _ = guard.origin
    return Obstacle(
        f"`{name}` keeps changing, and each change needs a new recording.",
        "Keep the value in a tensor: pass it as an argument, or change it in place.",
        line and line._replace(callee=""),
    )


def is_new_tensor(guard: Guard) -> bool:
    """Whether a place holds other tensors than it did, but like ones. They can be inputs."""
    if not isinstance(guard, Entry):
        return False
    old, new = Arguments((guard.value,), {}), Arguments((guard.place.get(),), {})
    is_data = not (old.arrays or any(tensor.requires_grad for tensor in old.tensors))
    return bool(old.tensors) and is_data and old.signature == new.signature


def reads_a_value(line: Line | None) -> Obstacle:
    return Obstacle(
        "Python reads a tensor's value here (`item()`, `if`, NumPy), or a shape that depends on "
        "one, and it keeps changing.",
        "Return the tensor with `.detach()` and read it outside the function, or compute with "
        "torch alone: `torch.where` can choose.",
        line,
    )


def too_many_signatures(most: int, arguments: Arguments, is_new_object: bool) -> Obstacle:
    if is_new_object:
        kinds = " or ".join(dict.fromkeys(type(each).__name__ for each in arguments.objects))
        cause = f"It is given a new {kinds} at each call, and such an argument counts by identity."
        return Obstacle(cause, "Pass tensors, alone or in a TensorDict, a dict or a dataclass.")
    return Obstacle(
        f"Its arguments have more signatures than the {most} that get a tape. Each shape, and each "
        "value of a Python number, is a signature.",
        "Pass a number that changes as a tensor, and pad batches to a few sizes.",
    )


def differs_from_its_tape(line: Line | None) -> Obstacle:
    return Obstacle(
        "It no longer does what was recorded, for a reason that no guard can see, so the replays "
        "since the last audit may have been stale.",
        "Pass what changes as an argument.",
        line and line._replace(callee=""),
    )


def does_not_compile(why: str) -> Obstacle:
    return Obstacle(
        f"Inductor failed on its tape ({why}).", "It replays uncompiled; leave compile out."
    )
