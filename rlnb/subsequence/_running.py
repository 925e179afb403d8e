"""Running a sequence without the plumbing around each member.

What a ``TensorDictModule`` asks at every call is asked once for the whole sequence, and only the
checks on the data remain.
"""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictSequential

from rlnb._internals.modules import hides_outputs, members_of, shortcut, shortcuts_allowed
from rlnb._internals.subsequence import call_member


def can_run_directly(sequence: TensorDictSequential, data: Any) -> bool:
    return (
        type(data) is TensorDict
        and sequence.inplace is None
        and not hides_outputs(sequence)
        and shortcuts_allowed()
    )


def run_directly(sequence: TensorDictSequential, data: TensorDictBase) -> TensorDictBase:
    for name, module in members_of(sequence).items():
        try:
            if not shortcut(module, data):
                data = call_member(sequence, module, data)
        except Exception as error:
            if hasattr(error, "add_note"):  # Python 3.11 and later
                error.add_note(f"Failed while executing module '{name}'.")
            raise
    return data
