"""Ctrl-C at a chosen moment."""

import contextlib
import itertools
import sys
from pathlib import Path

from nkern import models


@contextlib.contextmanager
def interrupted_at(moment):
    """Python raises Ctrl-C where a function starts or a call ends. This counts those places in nkern.models."""
    moments, folder = itertools.count(), str(Path(models.__file__).parent)

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(folder) and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
