"""What `python -m rlnb bench` measures: `rows` lists it, and the other modules build the workloads.

The lessons race the same workloads. None of this is part of the stable API.
"""
