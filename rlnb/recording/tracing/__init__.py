"""Run a function once, and note its kernels and its Python."""
