"""Every shader that the cases call for compiles in Chromium, whose compiler is stricter than wgpu's."""

import re

import pytest

from nkern.wgsl.runtime import pipelines, source
from tests.support import browser
from tests.support.wgsl_variants import variants

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.on("webgpu"),
    pytest.mark.skipif(not browser.CHROMIUM, reason="no Chromium"),
]


def test_the_cases_reach_every_template_and_function(gpu):
    def functions(texts):
        return {name for text in texts for name in re.findall(r"^fn (\w+)\(", text, re.MULTILINE)}

    found, files = variants(gpu), list(source._SHADERS.glob("**/*.wgsl"))
    assert {variant.template for variant in found} == {file.stem for file in files if file.parent.name == "templates"}
    assert not functions(file.read_text() for file in files) - functions(map(pipelines.wgsl_of, found))


def test_every_shader_makes_a_pipeline(gpu):
    found = {pipelines.wgsl_of(variant): variant for variant in variants(gpu)}
    errors = browser.errors([(text, pipelines.binding_types(variant)) for text, variant in found.items()])
    refused = [f"{variant}\n{error}" for variant, error in zip(found.values(), errors, strict=True) if error]
    assert not refused, f"{len(refused)} of {len(found)} shaders were refused. The first is {refused[0]}"


def test_the_browser_refuses_what_wgpu_lets_through():
    def shader(body, floats=4096):
        head = f"var<workgroup> board: array<f32, {floats}>; @compute @workgroup_size(64)"
        return f"{head} fn main(@builtin(local_invocation_index) i: u32) {{ board[i] = 1; {body} }}", []

    shaders = [shader(""), shader("if (i > 0) { workgroupBarrier(); }"), shader("", floats=4100)]
    sound, divergent, large = browser.errors(shaders)
    assert not sound
    assert "uniform control flow" in divergent
    assert "workgroup storage" in large
