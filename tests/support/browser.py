"""Headless Chromium's WebGPU as nkern's device: each call of wgpu's goes to a page that is served from loopback.

As a plugin it puts every WebGPU test there: `scripts/test -p tests.support.browser -k webgpu tests/ops`.
"""

import base64
import contextlib
import itertools
import json
import os
import queue
import re
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from nkern.core import registry
from nkern.wgsl.runtime.gpu import WebGpu
from tests.support.browser_limits import LIMITS
from tests.support.targets import planning_afresh

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

_PATIENCE = 300  # Seconds for one batch of calls, after which the browser is taken to hang.
_FLAGS = (
    "--headless",
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
)

_PAGE = f'<!doctype html><script type="module">{Path(__file__).with_suffix(".js").read_text()}</script>'


class BrowserError(Exception):
    pass


def pytest_configure(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(as_webgpu(validates=False))


@contextlib.contextmanager
def as_webgpu(validates=True):
    """Make a new browser the device called "webgpu".

    Work in place binds one buffer twice and writes it. wgpu allows that, but a browser that validates calls does not.
    """
    with _opened([] if validates else ["--enable-dawn-features=skip_validation"]) as page:
        info = {
            "adapter_type": "CPU",
            "vendor_id": 0,
            "device": page.receive(),
            "backend_type": "Dawn",
            "description": "",
        }
        device, granted = _Remote(page), {"limits": LIMITS, "features": set()}
        vars(device).update(granted, queue=_Queue(page))
        gpu = WebGpu(SimpleNamespace(info=info, request_device_sync=lambda **_: device, **granted))
        with (
            mock.patch.dict(registry._opened, {("webgpu", 0): gpu}),
            planning_afresh(),
        ):
            yield gpu


class _Page:
    """Calls wait here until one has something to return."""

    def __init__(self):
        self.numbers, self.calls = itertools.count(), []
        self.batches, self.replies = queue.Queue(), queue.Queue()

    def add(self, result, target, method, arguments=()):
        self.calls.append(json.dumps([result, target, method, arguments], default=_encoded))

    def send(self, *last):
        """The collector may add a release at any time, so the call whose value is wanted is put last here."""
        batch, self.calls = self.calls, []
        self.batches.put("\n".join([*batch, json.dumps([-1, *last], default=_encoded)]))

    def receive(self):
        reply = self.replies.get(timeout=_PATIENCE)
        if reply.get("error"):
            raise BrowserError(reply["error"])
        return reply["value"]


class _Remote:
    """An object in the page, with wgpu's names for its methods. Their keywords make up a descriptor."""

    def __init__(self, page, size=None):
        self._page, self._number, self.size = page, next(page.numbers), size

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)

        def call(*arguments, **descriptor):
            result = _Remote(self._page, descriptor.get("size"))
            self._page.add(
                result._number, self._number, _camel(name), [_camel(descriptor)] if descriptor else arguments
            )
            return result

        return call

    def __del__(self):
        self._page.add(None, self._number, "release")


class _Queue(_Remote):
    def read_buffer(self, *arguments):
        self._page.send(self._number, "readBuffer", arguments)
        return base64.b64decode(self._page.receive())


def _encoded(value):
    return {"remote": value._number} if isinstance(value, _Remote) else {"base64": base64.b64encode(value).decode()}


def _camel(value):
    """A name, or a descriptor's keys, as JavaScript spells them."""
    if isinstance(value, str):
        return re.sub("_(.)", lambda match: match[1].upper(), value)
    if isinstance(value, dict):
        return {_camel(key): x if isinstance(x, str) else _camel(x) for key, x in value.items() if x is not None}
    return list(map(_camel, value)) if isinstance(value, list) else value


@contextlib.contextmanager
def _opened(flags):
    page = _Page()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(_PAGE)

        def do_POST(self):
            page.replies.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if batch := page.batches.get():
                self.reply(batch)

        def reply(self, body):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [CHROMIUM, *_FLAGS, *flags, f"--user-data-dir={profile}", f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as browser:
            try:
                yield page
            finally:
                browser.terminate()
                page.batches.put(None)
                server.shutdown()
