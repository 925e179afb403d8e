"""The tape as a value: kernels on numbered slots, and no live object."""
