"""Bind a Program to one owner's memory, run it, and roll it back."""
