"""Tokens a second of a seeded RWKV-7 model."""

from benchmarks.models import SIZES, model_of

from .base import DEVICES, Benchmark, unit


class Rwkv7(Benchmark):
    """0.1B weights, or a toy on a GPU that the CPU emulates."""

    params = (DEVICES, ["float16", "int8"], ["decode", "batch of 8", "prompt"])
    param_names = ("device", "weights", "work")
    slow_to_set_up = True

    def prepare(self, weights: str, work: str) -> None:
        size = SIZES["tiny" if self.timer.is_slow else "0.1B"]
        self.model = model_of(size, self.timer.device, "float16", weights if weights == "int8" else None)

    @unit("tokens/s")
    def track_tokens_a_second(self, device: str, weights: str, work: str) -> float:
        if work == "prompt":
            return 128 / self.model.prompt_seconds(128)
        sequences, steps = (1, 16) if work == "decode" else (8, 8)
        return sequences / self.model.step_seconds(sequences, steps)
