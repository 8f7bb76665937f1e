"""The twin of `nkern.cuda.primitives.tile`: a Tile is an array of (vectors, lanes)."""

import functools

import numpy as np

where, filled, below, any_of = np.where, np.full_like, np.less, np.any
joined, transposed = np.vstack, np.transpose


def static_map(function, items, arguments):
    return tuple(None if item is None else function(item, *arguments) for item in items)


def static_reduce(function, items, state, arguments):
    return functools.reduce(lambda state, item: function(item, state, *arguments), items, state)


def clamp_min(x, floor):
    return np.where(x < floor, floor, x)


def clamp_max(x, ceiling):
    return np.where(x > ceiling, ceiling, x)


def ramp(vectors):
    return np.arange(len(vectors) if isinstance(vectors, np.ndarray) else vectors.value)[:, None]


def positions(model):
    return np.arange(model.size).reshape(model.shape)


def number_at(tile, position):
    return tile.reshape(-1, 1, 1)[position]


def constants(numbers):
    return np.array(numbers.value)[:, None]


def first_given(one, other):
    return other if one is None else one


def as_tile(number):
    return np.array([[number]])


def as_integer(tile):
    return tile[0].item()


def reduced(combine, tiles):
    return np.array([[functools.reduce(combine, tile.flat)] for tile in tiles])


def cut(tile, vectors):
    return tuple(tile.reshape(-1, getattr(vectors, "value", vectors), tile.shape[1]))


def with_vec(tile, vec):
    return tile.reshape(-1, vec)


def cut_columns(tile, vec):
    return tuple(np.hsplit(tile, tile.shape[1] // vec))


pinned, joined_columns = np.asarray, np.hstack


def as_row(tile):
    return tile.reshape(1, -1)


def rows_like(tile, model):
    return tile.reshape(len(model), -1)
