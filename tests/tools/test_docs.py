"""The examples in the docstrings and in the manual run, and print what they show."""

import doctest
import re
import runpy

import numpy as np
import pytest

import nkern as nk
from tests.support import ROOT

PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
TEXTS = {name: page.read_text("utf-8") for name, page in PAGES.items()}
EXAMPLES = {
    name: getattr(nk, name).__doc__
    for name in nk.__all__
    if not (isinstance(getattr(nk, name), type) and issubclass(getattr(nk, name), Exception))
} | {name: text.replace("```", "") for name, text in TEXTS.items() if ">>>" in text}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    examples = doctest.DocTestParser().get_doctest(EXAMPLES[name], {"nk": nk, "np": np}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples)
    assert attempted and not failed


def test_the_table_of_ops_is_current():
    script = runpy.run_path(str(ROOT / "scripts/op_table.py"))
    assert script["rewritten"](TEXTS["ops.md"]) == TEXTS["ops.md"], script["__doc__"]
    assert "| `log_softmax(x, axis=-1)` | `log_softmax_bwd(grad, y, axis=-1)` | autograd |" in TEXTS["ops.md"]


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "architecture.md"])
def test_quoted_code_is_the_sources(name):
    sources = "".join(path.read_text("utf-8") for path in ROOT.glob("nkern/**/softmax.*") if path.suffix != ".pyc")
    blocks = re.findall(r"```(?:python|wgsl)\n(.*?)```", TEXTS[name], re.DOTALL)
    assert blocks and [part for block in blocks for part in block.split("\n\n") if part.strip() not in sources] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_and_paths_lead_somewhere(name):
    named = re.findall(r"`((?:nkern|tests|scripts|examples|benchmarks)/[\w./]*)[` ]", TEXTS[name])
    missing = [path for path in named if not (ROOT / path).exists()]
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXTS[name]):
        target = PAGES[name].parent / (file or name)
        if not target.exists() or (heading and heading not in _anchors(target)):
            missing.append(f"{file}#{heading}")
    assert missing == []


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
