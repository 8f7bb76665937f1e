"""The tuples that kernels take, and facts of the hardware."""
