"""The CPU target: Numba loops over explicit vectors, shared among threads by one `prange`."""
