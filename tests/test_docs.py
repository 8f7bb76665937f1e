"""The examples in the docstrings and in the manual run, and print what they show."""

import doctest
from pathlib import Path

import numpy as np
import pytest

import nkern as nk

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLES = {
    name: getattr(nk, name).__doc__
    for name in nk.__all__
    if not (isinstance(getattr(nk, name), type) and issubclass(getattr(nk, name), Exception))
} | {
    page: (DOCS / page).read_text("utf-8").replace("```", "")
    for page in ("../README.md", "arrays.md", "products.md", "recurrences.md", "graphs.md", "pytorch.md")
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    examples = doctest.DocTestParser().get_doctest(EXAMPLES[name], {"nk": nk, "np": np}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples)
    assert attempted and not failed
