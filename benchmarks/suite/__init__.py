"""The asv suite. A device that is missing is skipped.

`asv run --python=same` times the installed nkern, on CUDA too if that is installed; `asv continuous main HEAD`
builds and compares two commits, without the CUDA extras.
"""
