"""nkern beside other libraries, in one run: `python -m benchmarks.peers --help`."""
