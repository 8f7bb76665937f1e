"""The examples in the docstrings and in the manual run, and print what they show."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import nkern as nk

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    name: getattr(nk, name).__doc__
    for name in nk.__all__
    if not (isinstance(getattr(nk, name), type) and issubclass(getattr(nk, name), Exception))
} | {
    page: (DOCS / page).read_text("utf-8").replace("```", "")
    for page in ("../README.md", "arrays.md", "products.md", "rope.md", "recurrences.md", "graphs.md", "pytorch.md")
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    examples = doctest.DocTestParser().get_doctest(EXAMPLES[name], {"nk": nk, "np": np}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples)
    assert attempted and not failed


def test_the_table_of_ops_is_current():
    pytest.importorskip("torch")
    from tests import op_table

    assert op_table.TABLE.search(op_table.PAGE.read_text("utf-8"))[0] == op_table.table(), op_table.__doc__


@pytest.mark.parametrize("page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text("utf-8")
    links = [page.parent / target for target in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths = [DOCS.parent / path for path in re.findall(r"`((?:nkern|tests|scripts|examples)/[\w./]*)`", text)]
    assert [path for path in links + paths if not path.exists()] == []
