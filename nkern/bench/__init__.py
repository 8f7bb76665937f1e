"""Timers and workloads, for `nkern bench` and the benchmarks."""
