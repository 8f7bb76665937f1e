"""Compiles shaders in headless Chromium's WebGPU, on a page that is served from loopback."""

import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

_PATIENCE = 300  # Seconds for one shader, after which the browser is taken to hang.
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

# A device that asks for nothing gets the default limits and no optional feature.
_PAGE = b"""<!doctype html><script type="module">
const post = (message) => fetch("/", {method: "POST", body: JSON.stringify(message)});
try {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  device.lost.then(({message}) => post({failure: message}));
  for (const [code, types] of await (await fetch("/shaders")).json()) {
    device.pushErrorScope("internal");
    device.pushErrorScope("validation");
    const entries = types.map((type, binding) => ({binding, visibility: GPUShaderStage.COMPUTE, buffer: {type}}));
    const layout = device.createPipelineLayout({bindGroupLayouts: [device.createBindGroupLayout({entries})]});
    device.createComputePipeline({layout, compute: {module: device.createShaderModule({code})}});
    const error = await device.popErrorScope(), internal = await device.popErrorScope();
    await post({error: (error ?? internal)?.message ?? ""});
  }
} catch (error) {
  await post({failure: String(error)});
}
</script>"""


def errors(shaders):
    """For each shader's text and the types of its bindings: why it makes no compute pipeline, or "" if it does."""
    messages, pages = queue.Queue(), {"/": _PAGE, "/shaders": json.dumps(shaders).encode()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(pages.get(self.path, b""))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(b"")
            messages.put(json.loads(body))

        def reply(self, body):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def next_error():
        message = messages.get(timeout=_PATIENCE)
        assert "failure" not in message, f"Chromium's WebGPU failed: {message['failure']}"
        return message["error"]

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [CHROMIUM, *_FLAGS, f"--user-data-dir={profile}", f"http://127.0.0.1:{server.server_port}/"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as browser:
            try:
                yield from (next_error() for _ in shaders)
            finally:
                browser.terminate()
                server.shutdown()
