"""What a new process waits for. asv runs each returned snippet, after its set-up, in a fresh interpreter."""

import tempfile
from textwrap import dedent

from .common import DEVICES, ONE_OF_EACH_KIND, device_or_skip


def timeraw_import() -> str:
    return "import nkern"


class FirstCall:
    """An op's first call, once the device is open and another kernel has loaded the compiler."""

    params = (DEVICES, ONE_OF_EACH_KIND)
    param_names = ("device", "op")
    repeat, rounds, timeout = 3, 1, 180

    def setup(self, device: str, op: str) -> None:
        device_or_skip(device)
        self.cache = tempfile.TemporaryDirectory()

    def teardown(self, device: str, op: str) -> None:
        self.cache.cleanup()

    def timeraw_compile(self, device: str, op: str) -> tuple[str, str]:
        set_up = f"""
            import os
            os.environ["NKERN_CACHE_DIR"] = {self.cache.name!r}
            import nkern as nk
            from nkern.cli.problem import Problem
            from nkern.cli.rig import Rig
            from nkern.cli.workloads import WORKLOADS
            call = WORKLOADS[{op!r}].bind(nk, Problem(Rig({device!r}), 4, 4096, "bfloat16").inputs)
            nk.synchronize()
        """
        return "call(); nk.synchronize()", dedent(set_up)
