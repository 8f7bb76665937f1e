"""nkern beside a plain copy and torch eager, in one run: `python -m benchmarks.peers --help`."""
