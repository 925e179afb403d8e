"""Functions from a Program to a Program."""
