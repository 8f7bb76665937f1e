"""Timers and workloads, for `nkern bench` and the benchmarks.

The benchmarks lend this folder to older commits, so it uses only nkern's public API and relative imports.
"""
