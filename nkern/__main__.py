"""`python -m nkern` is the `nkern` command."""

import sys

from nkern.cli import main

sys.exit(main())
