"""Workloads, benchmarks and exercises for the lesson on recurrent losses."""
