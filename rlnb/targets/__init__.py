"""Target-network updates that pair the tensors once and move them all in one call."""

from rlnb.targets._updaters import HardUpdate, SoftUpdate

__all__ = ["HardUpdate", "SoftUpdate"]
