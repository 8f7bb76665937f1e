"""Compiled kernels on disk: a second process compiles nothing, and no state of the cache gives a wrong result."""

import os
import shutil
import sys

import pytest

import nkern as nk
from nkern.core import cache
from nkern.jit.arguments import Function, Signature
from tests.support import ROOT, children

pytestmark = pytest.mark.on("cpu", "cuda")


def run_ops(device, ops=("silu",)):
    """Check some ops, and count the kernels that had to be compiled."""
    import warnings

    import nkern as nk
    from nkern import reference
    from nkern.core import cache
    from tests.support.checking import assert_close, noise, on

    saved, save = [], cache.save
    cache.save = lambda path, code: (saved.append(path), save(path, code))
    x = noise((3, 200))
    with warnings.catch_warnings(record=True) as caught:
        for op in ops:
            assert_close(getattr(nk, op)(on(device, x)), getattr(reference, op)(x))
    assert not caught, caught[0]
    return len(saved)


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_kernel_is_compiled_once_and_again_only_if_damaged(device, tmp_path):
    ops, tmp_path = ("silu", "relu", "tanh"), tmp_path / "Zoë's kernel cache"
    assert children.run(run_ops, device, ops, NKERN_CACHE_DIR=tmp_path) == 3

    cut, changed, _ = entries(tmp_path)
    cut.write_bytes(cut.read_bytes()[:20])
    changed.write_bytes(changed.read_bytes()[:-100] + b"\xff" * 100)
    assert children.run(run_ops, device, ops, NKERN_CACHE_DIR=tmp_path) == 2
    assert children.run(run_ops, device, ops, NKERN_CACHE_DIR=tmp_path) == 0


def test_an_entry_under_anothers_name_counts_as_damaged(tmp_path):
    cache.save(tmp_path / "one", b"code")
    shutil.copyfile(tmp_path / "one", tmp_path / "other")
    assert (cache.load(tmp_path / "one"), cache.load(tmp_path / "other")) == (b"code", None)


def test_processes_fill_one_cache_at_once(device, tmp_path):
    ops = ("silu", "relu", "tanh")
    racers = [children.start(run_ops, device, ops[i:] + ops[:i], NKERN_CACHE_DIR=tmp_path) for i in range(3)]
    assert sum([children.finish(racer) for racer in racers]) >= 3
    assert len(entries(tmp_path)) == 3
    assert children.run(run_ops, device, ops, NKERN_CACHE_DIR=tmp_path) == 0


def test_the_entries_used_longest_ago_make_way(monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_MOST_BYTES", 10_500)
    first, *later = (tmp_path / f"{number:040x}" for number in range(30))
    notes, draft = tmp_path / "notes.txt", later[0].with_suffix("." + "a" * 16)
    for stranger in (notes, draft):  # The draft is from a process that was killed.
        stranger.write_bytes(bytes(1000))
        os.utime(stranger, (0, 0))
    cache.save(first, bytes(968))
    for second, path in enumerate(later, 1):
        cache.save(path, bytes(968))
        os.utime(path, (second, second))
        os.utime(first, (0, 0))
        assert cache.load(first) == bytes(968)
    assert entries(tmp_path) == [first, *later[-9:], notes]


def test_few_saves_list_the_folder(monkeypatch, tmp_path):
    listings, listing = [], cache._listing
    monkeypatch.setattr(cache, "_listing", lambda parent: listings.append(parent) or listing(parent))
    for number in range(50):
        cache.save(tmp_path / f"{number:040x}", bytes(100_000))
    assert listings == [tmp_path]


def churn(folder, step):
    """Save and load entries in a small cache, and count those that were found."""
    from pathlib import Path

    from nkern.core import cache

    cache._MOST_BYTES, found = 32_000, 0
    for turn in range(1000):
        path, code = Path(folder, f"{turn * step % 101:040x}"), bytes([turn * step % 101]) * 968
        cache.save(path, code)
        loaded = cache.load(path)
        assert loaded in (code, None)
        found += loaded is not None
    return found


def test_processes_trim_one_cache_at_once(tmp_path):
    racers = [children.start(churn, str(tmp_path), step) for step in (1, 2, 3)]
    assert all(children.finish(racer) > 500 for racer in racers)
    assert 0 < sum(path.stat().st_size for path in entries(tmp_path)) <= 32_000 + 3 * 2000


def test_a_cache_that_cannot_be_written_costs_only_a_compilation(device, tmp_path):
    # Permissions would not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    assert children.run(run_ops, device, NKERN_CACHE_DIR=tmp_path / "file" / "cache") == 1


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() == 0, reason="needs permissions that bind")
def test_a_read_only_cache_is_still_read(tmp_path):
    cache.save(tmp_path / "old", b"code")
    tmp_path.chmod(0o555)
    cache.save(tmp_path / "new", b"code")
    assert (cache.load(tmp_path / "old"), cache.load(tmp_path / "new")) == (b"code", None)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
def test_the_folder_is_the_users_unless_named(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NKERN_CACHE_DIR", raising=False)
    assert cache.folder() == tmp_path / ".cache" / "nkern"
    monkeypatch.setenv("NKERN_CACHE_DIR", "~/kernels")
    assert cache.folder() == tmp_path / "kernels"


@pytest.fixture
def package(tmp_path):
    """A copy of nkern, to edit."""
    return shutil.copytree(os.path.dirname(nk.__file__), tmp_path / "source" / "nkern")


def test_editing_one_kernel_recompiles_no_other(target, device, package, tmp_path):
    path = os.pathsep.join([str(package.parent), str(ROOT), *sys.path])
    environment = {"NKERN_CACHE_DIR": tmp_path / "cache", "PYTHONPATH": path, "PYTHONSAFEPATH": 1}
    assert children.run(run_ops, device, ("relu", "softmax"), **environment) == 2
    with (package / target / "kernels" / "activation.py").open("a") as file:
        file.write("\n")
    assert children.run(run_ops, device, ("relu", "softmax"), **environment) == 1


USED = ["{}/kernels/norm", "{}/primitives/maths", "{}/templates/rows", "{}/runtime/compiler", "jit/values"]
UNUSED = ["{}/kernels/softmax", "{}/kernels/activation", "{}/templates/gemm", "{}/launch/rows", "ir/plan", "ops/checks"]


@pytest.mark.parametrize(
    ("compiled_for", "used", "unused"),
    [
        ("cpu", ["cpu/params/rows", "cpu/params/host", "core/polynomials", "ir/task"], ["cuda/kernels/norm"]),
        ("cuda", ["cuda/params/views"], ["cpu/kernels/norm"]),
    ],
    ids=["cpu", "cuda"],
)
def test_an_entry_depends_on_just_the_files_that_its_kernel_uses(monkeypatch, package, compiled_for, used, unused):
    monkeypatch.setattr(cache, "__file__", str(package / "core" / "cache.py"))
    for name in ("_source_digest", "_scanned"):
        monkeypatch.setattr(cache, name, getattr(cache, name).__wrapped__)
    tree = (Function("kernels.norm.rms_norm"),), Function("templates.rows.run_rows")
    modules = Signature(tree, 0, 0).modules(f"nkern.{compiled_for}")

    def matters(name):
        before, source = cache.entry("any", modules), package / f"{name.format(compiled_for)}.py"
        source.write_bytes(source.read_bytes() + b"\n")
        return cache.entry("any", modules) != before

    assert list(filter(matters, USED + used + UNUSED + unused)) == USED + used


def kernels_compiled_together(processes):
    import numpy as np

    import nkern as nk
    from nkern.core import cache
    from nkern.cpu.runtime import ahead
    from nkern.dispatch.graph import compile_together

    ahead._KERNELS_A_PROCESS, ahead.threads.worth, own = 1, lambda _: processes, []
    x, y, ops = np.arange(-2.0, 3.0), np.zeros(5), (nk.relu, nk.tanh, nk.silu, nk.gelu, nk.sigmoid, nk.squared_relu)
    with cache.watched(lambda: own.append(1)):
        compile_together("cpu", lambda: [op(x, out=y) for op in ops])
        ran, before = bool(y.any()), len(own)
        results = [op(x, out=y).tolist() for op in ops]
    return ran, before, len(own) - before, results[-1]


@pytest.mark.thorough
def test_other_processes_share_the_compiling_of_planned_kernels(tmp_path):
    ran, own, later, last = children.run(kernels_compiled_together, 2, NKERN_CACHE_DIR=tmp_path)
    assert (ran, later, last) == (False, 0, [0, 0, 0, 1, 4])
    assert 0 < own < len(list((tmp_path / "cpu").iterdir())) == 6
