"""How long a dispatch may keep a GPU busy, counted in the multiply-adds of a large matmul.

Windows resets a GPU that spends 2 s on one submit, and other systems have watchdogs too. The weights are rough, and err
towards more work.
"""

DISPATCH = 1 << 20
"""The least for any."""
BYTE = 16
ELEMENT = 2 * BYTE
"""That is loaded or stored."""
STATE_ELEMENT = 8
"""Of a time mix, for one token."""
TOKEN = 1 << 17
"""The least for each token along a sequence, which waits for the one before."""
LOGIT = 64
"""For one of sampling's passes."""

MOST = 1 << 34
"""Of one submit. It takes 2 s at 17 GFLOP/s."""
MOST_IF_DISCRETE = 1 << 36
"""That of a matmul of 4096 cubed. Smaller pieces would have too few tiles to fill a large GPU."""
