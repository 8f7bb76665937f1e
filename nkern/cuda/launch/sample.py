"""The launch that draws tokens."""

import math

from nkern.core.strides import ceil_div, ceil_power
from nkern.cuda.launch.layouts import axis_layout, matrix, real_spec, shared
from nkern.cuda.params.hardware import WARP
from nkern.cuda.params.scan import DIGIT_BITS, DRAWN_LOGITS, Draw
from nkern.cuda.runtime.kernel import Block, CudaDevice, calling, launch
from nkern.ir.plan import Plan
from nkern.ir.sampling import SampleTask
from nkern.jit.arguments import Const, Real, Tag

_DRAW_THREADS = 1024


def prepare(plan: Plan[CudaDevice], sampling: SampleTask) -> None:
    loader = plan.device.loader
    (rows, vocabulary), dtype = sampling.logits.shape, sampling.uniform.dtype
    threads = min(max(ceil_power(vocabulary) // DRAWN_LOGITS, WARP), _DRAW_THREADS * 4 // dtype.itemsize)
    spec, digits = real_spec(loader, dtype), tuple(range(1, 2**DIGIT_BITS + 1))
    draw = Draw(
        logits=matrix(sampling.logits, spec, (1, 0)),
        columns=axis_layout([(1, threads, 1)], range(0, threads * DRAWN_LOGITS, threads)),
        span=Const(threads * DRAWN_LOGITS),
        shares=shared(0, len(digits) * dtype.itemsize, spec, dtype),
        warps=Const(threads // WARP),
        digits=Tag(digits),
    )
    uniform, tokens = (matrix(operand.unsqueezed(), spec, (1, 1)) for operand in (sampling.uniform, sampling.tokens))
    sharpness = Real(1 / sampling.temperature if sampling.temperature else math.inf, dtype)
    # A mass is at most 1, so its two highest bits are 0.
    mass_bits = 8 * dtype.itemsize - 2 if sampling.temperature else 0
    cuts = Real(float(sampling.top_k), dtype), Real(sampling.top_p, dtype), Real(sampling.min_p, dtype)
    searches = 0 if sampling.top_k else 1, 2 if sampling.top_p < 1 else 1
    token_bits = ceil_div((vocabulary - 1).bit_length(), DIGIT_BITS) * DIGIT_BITS
    tree = draw, uniform, tokens, sharpness, cuts, searches, mass_bits, token_bits
    block = Block(threads, shared_bytes=threads // WARP * len(digits) * dtype.itemsize)
    launch(plan, calling("kernels.sample.sample", tree), block, rows)
