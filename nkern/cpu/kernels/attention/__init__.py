"""Attention, its gradients, and the paged cache."""
