"""What the tests of the WebGPU target share."""

import math
import re

from nkern.wgsl.runtime import pipelines

WINDOW = 1 << 17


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


def assert_cut_into_windows(bindings):
    assert WINDOW / 4 < max(bindings) <= WINDOW + pipelines.BINDING_SLACK
