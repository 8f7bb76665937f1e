"""Fixtures that reach into the WebGPU device."""

import pytest

from nkern.core import registry
from tests.support.webgpu import WINDOW


@pytest.fixture
def gpu(device, new_programs):
    """The Device itself. Plans made while a test has changed it are thrown away."""
    return registry.resolve(device)


@pytest.fixture
def dispatches(gpu, monkeypatch):
    """Every dispatch that is queued during the test."""
    seen, add = [], gpu.runtime.queue.add
    monkeypatch.setattr(gpu.runtime.queue, "add", lambda dispatch: (seen.append(dispatch), add(dispatch)))
    return seen


@pytest.fixture
def bindings(gpu, monkeypatch):
    """With a small window: the size of every binding that is made during the test."""
    sizes, create = [], gpu.runtime.gpu.create_bind_group

    def create_and_note(*, layout, entries):
        sizes.extend(entry["resource"].get("size", 0) for entry in entries)
        return create(layout=layout, entries=entries)

    monkeypatch.setattr(gpu, "max_binding_size", WINDOW)
    monkeypatch.setattr(gpu.runtime.gpu, "create_bind_group", create_and_note)
    return sizes
