"""Generalised advantage estimation."""

__all__: list[str] = []
