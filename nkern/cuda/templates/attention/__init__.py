"""Attention: the loops of its kernels, and the parts that they share."""
