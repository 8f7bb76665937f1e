"""Plans cross-entropy on a linear layer's logits, which are made and used up a chunk of tokens at a time."""

from dataclasses import dataclass
from typing import Any

from nkern.core import symbolic
from nkern.core.strides import ceil_div
from nkern.ir.formats import Weight
from nkern.ir.matmul import MatmulTask, one_matrix, run_matmul
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.reduce import clear, reduce_columns
from nkern.ir.task import MapTask
from nkern.ops import checks
from nkern.ops.loss.tokens import OPTIONS, Tokens

WANTED = {"x_wanted": bool, "weight_wanted": bool, "bias_wanted": bool}
"""The options that say which gradients to work out."""

_MOST_BYTES = 502 << 20  # Of a chunk's logits. The rest of 512 MiB is for the kernels' own scratch.
_ENOUGH_BYTES, _ENOUGH_ROWS = 64 << 20, 512
"""Each chunk reads and writes the weight's whole gradient. Only tensor cores need more than these to hide that."""
_TILE_ROWS, _PITCH_BYTES = 128, 128

Gradients = tuple[Operand | None, Operand | None, Operand | None]


def plan_loss(plan: Plan, *options: Any, x: Operand, weight: Operand, target: Operand, bias: Operand | None) -> None:
    head = _Head.checked(plan, options, x, weight, target, bias)
    head.run(head.tokens.loss_result(), (None, None, None))


def plan_bwd(
    plan: Plan, *options: Any, grad: Operand, x: Operand, weight: Operand, target: Operand, bias: Operand | None
) -> None:
    head = _Head.checked(plan, options, x, weight, target, bias)
    checks.floats(plan, x, grad)
    head.tokens.check_grad(grad)
    head.run(None, head.gradients(options, widened=False), grad=grad)


def plan_both(plan: Plan, *options: Any, x: Operand, weight: Operand, target: Operand, bias: Operand | None) -> None:
    """A mean or a sum, the gradients of the sum, and what a mean divides those by.

    A float16 gradient would underflow if it were divided before a scaled loss's factor is known.
    """
    head = _Head.checked(plan, options, x, weight, target, bias)
    loss, gradients = head.tokens.loss_result(), head.gradients(options, widened=True)
    if head.tokens.reduction == "mean":
        head.run(loss, gradients, count=plan.result((), plan.arithmetic, ()))
    else:
        plan.no_result("a sum has no count")
        head.run(loss, gradients)


@dataclass(frozen=True)
class _Head:
    plan: Plan
    tokens: Tokens
    x: Operand
    weight: Operand
    bias: Operand | None

    @classmethod
    def checked(
        cls, plan: Plan, options: tuple[Any, ...], x: Operand, weight: Operand, target: Operand, bias: Operand | None
    ) -> "_Head":
        checks.floats(plan, x, weight, bias)
        checks.has_rank(plan, x, 1)
        if len(weight.shape) != 2 or weight.shape[1] != x.shape[-1]:
            raise checks.misshapen(plan, weight, f"(V, {x.shape[-1]}) for x of shape {x.shape}")
        checks.has_shape(plan, bias, weight.shape[:1], f"for weight of shape {weight.shape}")
        return cls(plan, Tokens.checked(plan, options[: len(OPTIONS)], x, weight.shape[0], target), x, weight, bias)

    def gradients(self, options: tuple[Any, ...], *, widened: bool) -> Gradients:
        """The next three results. The parameters' may be `widened` to the dtype that they are summed in."""

        def result(name: str, primal: Operand | None, wanted: bool) -> Operand | None:
            if not (primal and wanted):
                self.plan.no_result(f"{name} is None")
                return None
            dtype = self.plan.arithmetic if widened and primal is not self.x else primal.dtype
            return self.plan.result(primal.shape, dtype, checks.compatible_dtypes(dtype), in_place=False)

        primals = self.x, self.weight, self.bias
        d_x, d_weight, d_bias = map(result, ("x", "weight", "bias"), primals, options[len(OPTIONS) :])
        return d_x, d_weight, d_bias

    def run(
        self, loss: Operand | None, gradients: Gradients, *, grad: Operand | None = None, count: Operand | None = None
    ) -> None:
        """The gradients are of the loss, times `grad`; or without one, of the tokens' sum."""
        plan, tokens = self.plan, self.tokens
        counted = tokens.counted()
        count = tokens.count(counted, count)
        losses = tokens.scratch() if loss and tokens.reduction != "none" else loss
        if tokens.target.size:
            self._run_chunks(counted, grad and grad.broadcast(counted.shape), grad and count, losses, gradients)
        else:
            for gradient in filter(None, gradients):
                clear(plan, gradient)
        if loss and losses and losses is not loss:
            tokens.reduce(losses, count, loss)

    def _run_chunks(
        self, counted: Operand, grad: Operand | None, count: Operand | None, loss: Operand | None, gradients: Gradients
    ) -> None:
        plan, (d_x, d_weight, d_bias), classes = self.plan, gradients, self.weight.shape[0]
        x, d_x = one_matrix(self.x, plan.contiguous_input), d_x and one_matrix(d_x, plan.contiguous_output)
        by_token = [
            each and one_matrix(each.unsqueezed(), plan.contiguous_output if each is loss else plan.contiguous_input)
            for each in (self.tokens.target, counted, grad, loss)
        ]
        weight, d_weight = self.weight.batched(), d_weight and d_weight.batched()
        rows, dtype = x.shape[2], x.dtype if plan.device.has_tensor_cores else plan.arithmetic
        pitch = ceil_div(classes * dtype.itemsize, _PITCH_BYTES) * _PITCH_BYTES
        height = symbolic.concrete(self._chunk_rows(pitch))
        chunks = symbolic.concrete(ceil_div(rows, height))
        scratch = plan.scratch((1, 1, min(rows, height), pitch // dtype.itemsize), dtype).sliced(3, 0, classes)
        weight_sums, bias_sums = (_Sum.of(plan, gradient, chunks) for gradient in (d_weight, d_bias))

        for chunk in range(chunks):
            start, stop = chunk * height, rows if chunk == chunks - 1 else (chunk + 1) * height
            own_x, logits = x.sliced(2, start, stop), scratch.sliced(2, 0, stop - start)
            target, flags, own_grad, losses = (each and each.sliced(2, start, stop).stepping(3) for each in by_token)
            assert target and flags
            with plan.temporaries():
                bias = self.bias and self.bias.broadcast(logits.shape)
                run_matmul(plan, MatmulTask(own_x, Weight.dense(weight), logits, bias))
                d_logits = logits if any(gradients) else None
                self.tokens.run(logits, target, flags, grad=own_grad, count=count, loss=losses, d_logits=d_logits)
                if d_x and d_x.size:
                    run_matmul(plan, MatmulTask(logits, Weight.dense(weight.transposed()), d_x.sliced(2, start, stop)))
                if weight_sums and weight_sums.result.size:
                    earlier, y = weight_sums.step(chunk)
                    factor = Weight.dense(own_x.transposed())
                    run_matmul(plan, MatmulTask(logits.transposed(), factor, y, residual=earlier))
                if bias_sums:
                    _add_rows(plan, logits.view(logits.shape[2:], logits.strides[2:]), *bias_sums.step(chunk))

    def _chunk_rows(self, pitch: int) -> int:
        rows = min(_MOST_BYTES, self.plan.device.largest) // pitch
        if not self.plan.device.has_tensor_cores:
            rows = min(rows, max(_ENOUGH_BYTES // pitch, _ENOUGH_ROWS))
        return rows // _TILE_ROWS * _TILE_ROWS or rows or 1


@dataclass(frozen=True)
class _Sum:
    """A result that is summed over the chunks, and rounded only by the last."""

    result: Operand
    running: Operand
    chunks: int

    @classmethod
    def of(cls, plan: Plan, result: Operand | None, chunks: int) -> "_Sum | None":
        if not result:
            return None
        is_enough = chunks == 1 or result.dtype == plan.arithmetic
        return cls(result, result if is_enough else plan.scratch(result.shape, plan.arithmetic), chunks)

    def step(self, chunk: int) -> tuple[Operand | None, Operand]:
        """What this chunk's term is added to, and where that goes."""
        return self.running if chunk else None, self.result if chunk == self.chunks - 1 else self.running


def _add_rows(plan: Plan, rows: Operand, earlier: Operand | None, y: Operand) -> None:
    term = plan.scratch(y.shape, earlier.dtype) if earlier else y
    reduce_columns(plan, rows, term)
    if earlier:
        plan.map(MapTask("elementwise.add", y.shape, {"a": earlier, "b": term}, {"y": y}, {"number": 0.0}))
