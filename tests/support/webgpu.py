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
    constants = {name: int(value) for name, value in re.findall(r"const (\w+) = (\d+)u;", text)}
    total = 0
    for element, length in re.findall(r"var<workgroup> \w+: array<(\w+), (.*)>;", text):
        terms = (constants.get(term) or int(term.removesuffix("u")) for term in length.split(" * "))
        total += {"f32": 4, "vec2f": 8, "vec4f": 16}[element] * math.prod(terms)
    return total
