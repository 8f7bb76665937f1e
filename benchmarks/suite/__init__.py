"""The asv suite, which docs/benchmarks.md describes. It imports nothing from asv, so it also runs without it."""
