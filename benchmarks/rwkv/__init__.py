"""Whole RWKV-7 models of real sizes beside the `rwkv` package: `python -m benchmarks.rwkv --device D`."""
