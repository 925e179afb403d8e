"""What each lesson shares with the benchmarks: its naive baseline, workloads and exercises."""
