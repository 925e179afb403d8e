"""Replay buffers and samplers."""

__all__: list[str] = []
