"""Learning runs on real tasks. `python -m benchmarks.learning --help` says how to take one."""
