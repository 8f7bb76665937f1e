"""The templating step."""

import textwrap

import pytest

from nkern.wgsl.runtime import source

pytestmark = pytest.mark.on("webgpu")


def test_the_templating_step(device, tmp_path, monkeypatch):
    (tmp_path / "one.wgsl").write_text("fn f${n}() {\n}\n")
    outer = """\
        const N = 2u;
        #for n in range(2)
        #include "one"
        #end
        fn main() {
          // A remark.
          for (var j = 0u; j < N; j++) {
            #if size > 8
            large();
            #elif size > 4
            f${size // 8}();
            #else
            small();
            #end
          }
        }
    """
    (tmp_path / "outer.wgsl").write_text(textwrap.dedent(outer))
    monkeypatch.setattr(source, "_SHADERS", tmp_path)
    want = "const N = 2u; fn f1() { } fn main() { { const j = 0u; f1(); } { const j = 1u; f1(); } }"
    assert source.render("outer", {"size": 8}).split() == want.split()
