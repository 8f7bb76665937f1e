"""llama.cpp, through its `llama-bench`, which must be on the PATH."""

import json
import os
import subprocess

PROGRAM = "llama-bench"


def seconds(path: str, threads: int, prompt: int, steps: int, flash_attention: bool) -> float:
    """Of a prompt, or of so many steps, after a whole run to warm up. It draws no tokens."""
    runs = 2 if steps else 1  # Its own warm-up is a whole prompt, but only one step.
    options = {"-m": path, "-t": threads, "-p": prompt, "-n": steps, "-fa": int(flash_attention), "-r": runs}
    command = [PROGRAM, "-o", "json", *(str(word) for option in options.items() for word in option)]
    # A step is many short waits, which are much longer while two threads share a core.
    environment = os.environ | ({"OMP_PROC_BIND": "true"} if steps else {})
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True, env=environment).stdout)
    return result["samples_ns"][-1] / 1e9
