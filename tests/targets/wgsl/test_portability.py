"""The shaders beyond wgpu's Vulkan: run in Chromium, whose compiler is stricter, and translated to Metal and HLSL."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from nkern.core import registry
from nkern.wgsl.runtime import pipelines, source
from tests.support import browser
from tests.support.wgsl_variants import planned, tuned

pytestmark = [pytest.mark.thorough, pytest.mark.on("webgpu")]

_TRANSLATOR = ["--manifest-path", Path(__file__).parent / "translator/Cargo.toml"]
needs_chromium = pytest.mark.skipif(not browser.CHROMIUM, reason="no Chromium")
text_of = cache(pipelines.wgsl_of)


@cache
def trials():
    return list(planned(registry.resolve("webgpu")))


def shaders():
    return {text_of(variant): variant for _, _, variants in trials() for variant in variants}


@pytest.fixture
def chromium(device):
    with browser.as_webgpu() as gpu:
        yield gpu


@pytest.fixture
def translate(tmp_path):
    """A function that gives naga's complaints about these texts, having left their translations in `tmp_path`."""
    if not shutil.which("cargo") or subprocess.run(["cargo", "fetch", *_TRANSLATOR]).returncode:
        pytest.skip("no cargo, or it cannot fetch naga")

    def complaints(texts):
        names = [f"{number}.wgsl" for number in range(len(texts))]
        for name, text in zip(names, texts):
            (tmp_path / name).write_text(text)
        done = subprocess.run(
            ["cargo", "run", "-q", *_TRANSLATOR, *names], cwd=tmp_path, capture_output=True, text=True
        )
        return done.returncode and done.stderr

    return complaints


def assert_reach_everything(variants):
    def functions(texts):
        return {name for text in texts for name in re.findall(r"^fn (\w+)\(", text, re.MULTILINE)}

    files = list(source._SHADERS.glob("**/*.wgsl"))
    assert {each.template for each in variants} == {file.stem for file in files if file.parent.name == "templates"}
    assert not functions(file.read_text() for file in files) - functions(map(text_of, variants))


def covering():
    """Few trials, of little text, whose shaders have every line that any has, but for its numbers and its operand."""

    @cache
    def lines(variant):
        names = "|".join(sorted((spec.name for spec in variant.specs), key=len, reverse=True))
        text = re.sub(rf"(?<![a-z])({names})(?![a-z])|\d+", "", text_of(variant))
        return {line.strip() for line in text.splitlines()}

    found = [set().union(*map(lines, variants)) for _, _, variants in trials()]
    costs = [sum(len(text_of(variant)) for variant in variants) or 1 for _, _, variants in trials()]
    left = set().union(*found)
    while left:
        best = max(range(len(found)), key=lambda place: len(found[place] & left) / costs[place])
        left -= found[best]
        yield trials()[best]


@needs_chromium
def test_every_line_of_the_shaders_runs_in_chromium(device):
    failures, ran, chosen = [], set(), list(covering())
    for binds_twice in (False, True):
        cases = [(trial, tuning) for trial, tuning, variants in chosen if any(variants.values()) == binds_twice]
        with browser.as_webgpu(validates=not binds_twice) as gpu:
            for trial, tuning in cases:
                try:
                    with tuned(gpu, tuning._replace(packs_halves=False)):  # Only NVIDIA is known to round so.
                        trial.check()
                except (AssertionError, browser.BrowserError) as error:
                    failures.append(f"{trial.name}: {error}")
        print(f"{gpu.describe()}: {len(cases)} cases, {len(gpu.runtime.pipelines)} shaders, {binds_twice=}")
        ran.update(gpu.runtime.pipelines)
    assert not failures, "\n".join(failures)
    assert_reach_everything(ran)


@needs_chromium
def test_chromium_refuses_what_wgpu_lets_through(chromium):
    def compile(body, floats=4096):
        head = f"var<workgroup> board: array<f32, {floats}>; @compute @workgroup_size(64)"
        code = f"{head} fn main(@builtin(local_invocation_index) i: u32) {{ board[i] = 1; {body} }}"
        gpu = chromium.runtime.gpu
        gpu.create_compute_pipeline(layout="auto", compute={"module": gpu.create_shader_module(code=code)})
        chromium.synchronize()

    compile("")
    with pytest.raises(browser.BrowserError, match="uniform control flow"):
        compile("if (i > 0) { workgroupBarrier(); }")
    with pytest.raises(browser.BrowserError, match="workgroup storage"):
        compile("", floats=4100)


@needs_chromium
def test_chromium_validates_every_shader(chromium):
    for text, variant in shaders().items():
        chromium.runtime.gpu.create_shader_module(code=text)
        try:
            chromium.synchronize()
        except browser.BrowserError as error:
            pytest.fail(f"{variant}\n{error}")


def test_naga_translates_every_shader_to_metal_and_hlsl(device, translate, tmp_path):
    found = shaders()
    assert_reach_everything(found.values())
    assert not translate(list(found))
    for suffix, entry in [("metal", "kernel void"), ("hlsl", "[numthreads(")]:
        assert sum(entry in file.read_text() for file in tmp_path.glob(f"*.{suffix}")) == len(found)
    print(f"naga translated {len(found)} shaders")
    assert "0.wgsl" in translate(["@compute @workgroup_size(1) fn main() { let wide = 1lf; }"])
