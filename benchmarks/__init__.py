"""`peers` compares nkern with other libraries, and `history` runs the asv `suite` on its commits.

Both measure in a `worker`, and keep a `record`. Whatever a worker imports must also run on older commits' packages:
it takes only the public API and `nkern.bench` from nkern, and anything else through `compat`.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Refusal(Exception):
    """The command cannot do as it was asked. The message is for its user."""
