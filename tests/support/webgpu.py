"""What the tests of the WebGPU target share."""

import math
import re

import numpy as np

from nkern.wgsl.runtime import pipelines
from tests.support.checking import F32

WINDOW = 1 << 17


def normal(*shape, dtype=F32):
    return np.random.default_rng(shape).normal(0.5, 2, shape).astype(dtype)


def workgroup_bytes(variant):
    """wgpu does not check this limit."""
    text = pipelines.wgsl_of(variant)
    constants = dict(re.findall(r"const (\w+) = (.*);", text))

    def value(expression):
        expression = re.sub(r"\b[A-Za-z]\w+", lambda name: str(value(constants[name[0]])), expression)
        return eval(re.sub(r"(\d)u", r"\1", expression).replace("/", "//"))

    total = 0
    for element, lengths in re.findall(r"var<workgroup> \w+: (?:array<)+(\w+), (.*)>;", text):
        total += {"f32": 4, "vec2f": 8, "vec2u": 8, "vec4f": 16}[element] * math.prod(map(value, lengths.split(">, ")))
    return total
