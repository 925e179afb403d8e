"""What the notebooks import: a module of material for each lesson, and one in `exercises`.

This is course material. It changes with the lessons, and is not part of the stable API.
"""
