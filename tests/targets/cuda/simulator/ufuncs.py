"""The twin of `nkern.cuda.primitives.ufuncs`, whose names are NumPy's."""

import numpy as np


def __getattr__(name):
    function = getattr(np, name.removesuffix("_of_negative"))
    return lambda *tiles: function(*tiles).astype(tiles[0].dtype)
