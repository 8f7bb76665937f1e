"""Values of the options that sections share."""

import argparse
import fnmatch

from nkern.bench.workloads import WORKLOADS

DTYPES = ("bfloat16", "float16", "float32")
FAMILIES = list(dict.fromkeys(workload.family for workload in WORKLOADS.values()))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape like 11008x4096")
    return tuple(map(positive, text.split("x")))


def workloads(pattern: str) -> list[str]:
    """By a name, a pattern or a family."""
    if pattern in WORKLOADS:
        return [pattern]
    ops = [op for op, workload in WORKLOADS.items() if workload.family == pattern or fnmatch.fnmatch(op, pattern)]
    if not ops:
        raise argparse.ArgumentTypeError(f"{pattern!r} matches no family and none of {', '.join(WORKLOADS)}")
    return ops
