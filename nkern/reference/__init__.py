"""Every op in float64 NumPy, under its public name and arguments: the oracle for tests and benchmarks.

Arguments are NumPy arrays of any dtype, and results are float64 and unrounded. No op ever falls back to this.
"""

from nkern.reference.products import *  # noqa: F403
from nkern.reference.rows import *  # noqa: F403
from nkern.reference.scans import *  # noqa: F403
