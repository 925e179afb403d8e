"""Lesson 3: the memory that the explorer needs."""


def memory(members: int, observations: int, width: int) -> int:
    """Bytes for ``differing_members``, and for the copies of the naive step and the check."""
    return 8 * members * (observations + 1) * (4 * (width + members) + 500)
