"""Decoder-only transformers: their settings, layers and paged cache."""
