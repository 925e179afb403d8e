"""The one home of private torch, tensordict and torchrl names.

Each name used here is pinned by a test in ``tests/internals``, so an upgrade that moves one fails
there first.
"""
