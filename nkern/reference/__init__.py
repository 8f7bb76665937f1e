"""Every op in float64 NumPy, under its public name and arguments: the oracle for tests and benchmarks.

Arguments are NumPy arrays of any dtype, and results are float64 and unrounded. No op ever falls back to this.
"""

from nkern.reference.activation import *  # noqa: F403
from nkern.reference.attention import *  # noqa: F403
from nkern.reference.elementwise import *  # noqa: F403
from nkern.reference.loss import *  # noqa: F403
from nkern.reference.matmul import *  # noqa: F403
from nkern.reference.norm import *  # noqa: F403
from nkern.reference.recurrence import *  # noqa: F403
from nkern.reference.rope import *  # noqa: F403
from nkern.reference.softmax import *  # noqa: F403
