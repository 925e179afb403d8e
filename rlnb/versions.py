"""Whether the installed TorchRL is one that rlnb has been tried with.

A fast path does what TorchRL's code did when the path was written. With any other release it could
give an outdated answer without an error, so each one asks `untried` first.
"""

import warnings

import tensordict
import torchrl

from rlnb._internals.methods import Methods
from rlnb.explaining import Reason

__all__ = ["TRIED", "outdated", "untried"]

TRIED = {"torchrl": "0.15", "tensordict": "0.15"}


def _find_untried() -> Reason | None:
    for package in (torchrl, tensordict):
        name, version = package.__name__, str(package.__version__)
        if not version.startswith(f"{TRIED[name]}."):
            return Reason(
                f"{name} {version}",
                "rlnb has not been tried with this release, so it runs TorchRL's own code, with "
                "TorchRL's speed and results.",
                f'Upgrade rlnb, or run: pip install "{name}=={TRIED[name]}.*"',
            )
    return None


_UNTRIED = _find_untried()
if _UNTRIED is not None:
    warnings.warn(str(_UNTRIED), stacklevel=2)


def untried() -> Reason | None:
    """Why no fast path may copy TorchRL's logic, or None if they all may."""
    return _UNTRIED


def outdated(methods: Methods) -> Reason | None:
    """Why a fast path may not stand in for `methods`: `untried`, or one has been replaced."""
    if _UNTRIED is None and (name := methods.replaced()):
        return Reason(name, "It was replaced on its class, so it must be called.", "Put it back.")
    return _UNTRIED
