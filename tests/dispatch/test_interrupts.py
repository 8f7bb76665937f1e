"""After an interrupt, the next call is right."""

import signal

import pytest

import nkern as nk
from nkern.core import process
from tests.support import children
from tests.support.checking import assert_close, on


@pytest.fixture
def ctrl_c():
    """Sends it, even if this process was started with it ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


def interrupted_and_called_again(device, module):
    """Ctrl-C comes as `module` is imported, or else as a compilation starts. Returns the kernels compiled after it."""
    import signal
    import sys

    import pytest

    import nkern as nk
    from nkern import reference
    from nkern.core import cache
    from tests.support.checking import assert_close, noise, on

    pending, saved = [signal.SIGINT], []

    def interrupt():
        if pending:
            signal.raise_signal(pending.pop())

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if module:
        sys.addaudithook(lambda event, given: event == "import" and given[0] == module and interrupt())
    else:
        cache.load = lambda path, load=cache.load: interrupt() or load(path)
    x = noise((3, 200))
    with pytest.raises(KeyboardInterrupt):
        nk.silu(on(device, x))
    cache.save = lambda path, code: saved.append(path)
    assert_close(nk.silu(on(device, x)), reference.silu(x))
    return len(saved)


@pytest.mark.parametrize(
    ("target", "module"),
    [("cpu", "numba.core.typing"), ("cuda", "numba.core.typing"), ("webgpu", "wgpu.backends.wgpu_native._api")],
)
def test_an_interrupt_while_the_compiler_is_imported(device, module, tmp_path):
    empty_cache = {"NKERN_CACHE_DIR": tmp_path} if device.startswith("cuda") else {}  # Or Numba is never imported.
    children.run(interrupted_and_called_again, device, module, **empty_cache)


@pytest.mark.on("cpu", "cuda")
def test_an_interrupt_waits_for_a_compilation(device, tmp_path):
    assert children.run(interrupted_and_called_again, device, None, NKERN_CACHE_DIR=tmp_path) == 0


def test_a_second_interrupt_does_not_wait(ctrl_c):
    passed = []
    with pytest.raises(KeyboardInterrupt), process.defer_sigint():
        for press in (1, 2):
            ctrl_c()
            passed.append(press)
    assert passed == [1]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.on("webgpu")
def test_an_interrupt_loses_no_queued_work(device, ctrl_c, monkeypatch):
    from nkern.wgsl.runtime import compat

    y, encode = nk.relu(on(device, [-1, 271828])), compat.encode
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compat, "encode", lambda *given: ctrl_c() or encode(*given))
        nk.synchronize(device)
    assert_close(y, [0, 271828])
