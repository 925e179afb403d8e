"""Replay buffers and samplers: subclasses of TorchRL's, on TorchRL's own storages."""

from rlnb.replay._buffers import ReplayBuffer, TensorDictReplayBuffer

__all__ = ["ReplayBuffer", "TensorDictReplayBuffer"]
