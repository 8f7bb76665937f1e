"""Set-up for every test of torch."""

import sys

import pytest


@pytest.fixture(autouse=True)
def _nothing_compiled():
    """Past a few recompilations of one function, Dynamo would refuse it or run it eagerly."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
