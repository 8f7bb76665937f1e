"""Runs a test's function in a fresh Python, for what one process can show only once."""

import inspect
import json
import os
import subprocess
import sys
import textwrap

from tests.support import ROOT

_PATIENCE = 300  # Seconds, after which a child is taken to hang.


def start(function, *arguments, **environment):
    """`function` must import all that it uses, and return something that JSON can hold."""
    source = textwrap.dedent(inspect.getsource(function))
    program = f"{source}\nimport json\nprint(json.dumps({function.__name__}(*{arguments!r})))"
    return subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(child):
    with child:
        try:
            output, errors = child.communicate(timeout=_PATIENCE)
        finally:
            child.kill()
    assert child.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def run(function, *arguments, **environment):
    return finish(start(function, *arguments, **environment))
