"""The twin of `nkern.cuda.tile`: a Tile is an array of (runs, lanes)."""

import functools

import numpy as np

where, filled, below = np.where, np.full_like, np.less


def inlined(function):
    return function


def each(function, items, arguments):
    return tuple(None if item is None else function(item, *arguments) for item in items)


def carried(function, items, state, arguments):
    return functools.reduce(lambda state, item: function(item, state, *arguments), items, state)


def at_least(x, floor):
    return np.where(x < floor, floor, x)


def at_most(x, ceiling):
    return np.where(x > ceiling, ceiling, x)


def ramp(runs):
    return np.arange(len(runs) if isinstance(runs, np.ndarray) else runs.value)[:, None]


def constants(numbers):
    return np.array(numbers.value)[:, None]


def first_given(one, other):
    return other if one is None else one


def as_tile(number):
    return np.array([[number]])


def as_integer(tile):
    return tile[0].item()


def folded(combine, tiles):
    return np.array([[functools.reduce(combine, tile.flat)] for tile in tiles])


def cut(tile, runs):
    return tuple(tile.reshape(-1, runs, tile.shape[1]))


def relaned(tile, lanes):
    return tile.reshape(-1, lanes)
