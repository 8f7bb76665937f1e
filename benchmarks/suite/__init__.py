"""The asv suite, which docs/benchmarks.md describes. It imports nothing from asv, so it also runs without it."""

import sys
from pathlib import Path

# asv imports the suite on its own. The repository goes last, so that the nkern being timed is still the one found.
sys.path.append(str(Path(__file__).parents[2]))
