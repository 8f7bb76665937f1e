"""Ops under jax.jit, jax.grad and jax.vmap."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families.recurrence import V4, usual
from tests.support import libraries
from tests.support.autograd import ONE_OF_EACH_KIND, TWINNED, gradients, leaves
from tests.support.cases import EVERY_OP
from tests.support.checking import BF16, F32, F64, as_tuple, assert_close, noise
from tests.support.fused import differences, expected, gated_arguments, gated_norm

jax = pytest.importorskip("jax")
jnp = jax.numpy

pytestmark = pytest.mark.on("cpu", "cuda")
SLOW_ON_THE_CPU = pytest.mark.parametrize("target", ["cuda", pytest.param("cpu", marks=pytest.mark.thorough)])


def _cases_for(target, thorough):
    usual = [case for case in TWINNED if case in EVERY_OP and (target == "cuda" or case.op in ONE_OF_EACH_KIND)]
    return [] if target not in ("cpu", "cuda") else TWINNED if thorough else usual


@pytest.fixture
def put(target, device):
    return libraries.jax(target).make


@pytest.mark.listed.with_args(_cases_for)
def test_each_op_and_its_gradient(target, put, case):
    inputs = case.inputs()
    arrays = {name: put(x) for name, x in inputs.items()}
    wanted = gradients(case.twin(), leaves(case, "cpu", F64), case.options)

    @jax.jit
    def both(arrays):
        def call(varied):
            return as_tuple(getattr(nk, case.op)(**arrays | varied, **case.options))

        results, backward = jax.vjp(call, {name: arrays[name] for name in wanted})
        grads = (jnp.asarray(noise(y.shape, BF16, seed), y.dtype) for seed, y in enumerate(results))
        return results, backward(tuple(grads))[0]

    results, found = both(arrays)
    case.assert_results([np.asarray(y) for y in results], case.expected(inputs), inputs)
    for name, want in wanted.items():
        assert found[name].dtype == inputs[name].dtype
        assert_close(np.asarray(found[name]), want.numpy(), f"the gradient of {name}")


@pytest.mark.parametrize("compiled", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_fused_function(put, compiled):
    *arrays, eps = arguments = gated_arguments()
    grad = noise((3, 200), seed=9)
    assert_close(np.asarray(compiled(gated_norm)(*map(put, arrays), eps)), *expected(gated_norm, arguments))
    found = compiled(jax.grad(lambda *xs: (gated_norm(*xs, eps) * grad).sum(), (0, 1, 2)))(*map(put, arrays))
    for got, want in zip(found, differences(gated_norm, [grad], arguments), strict=True):
        assert_close(np.asarray(got), want)


def test_version_4s_state_is_handed_on_as_a_constant(put):
    case = usual(V4, [2, 3], return_state=True)
    inputs = case.inputs()
    arrays = {name: put(x) for name, x in inputs.items()}

    def loss(v):
        _, state = nk.time_mix_v4(**arrays | {"v": v}, **case.options)
        return nk.time_mix_v4(**arrays | {"v": v, "state": state}, **case.options)[0].sum()

    later = inputs | {"state": case.expected(inputs)[1]}
    want = reference.time_mix_v4_bwd(np.ones(case.shape), **later, seqs=case.sequences())[2]
    assert_close(np.asarray(jax.grad(loss)(arrays["v"])), want)


def test_gradients_through_scan_checkpoint_and_vmap_with_results_unused(put):
    three = nk.fuse(lambda x, y: (x > y, x + y, x * y))

    def loss(y):
        step = jax.checkpoint(lambda x, _: (three(x, y)[2], None))
        return jax.lax.scan(step, y, length=2)[0].sum()

    y = noise((2, 9))
    assert_close(np.asarray(jax.jit(jax.vmap(jax.grad(loss)))(put(y))), 3 * y.astype(F64) ** 2)


def test_bfloat16_constants_of_other_libraries_and_vmap(device, put):
    x, weight = noise((2, 3, 200), BF16), noise(200, BF16, 1)
    held = nk.asarray(weight, device=device)
    found = jax.jit(jax.vmap(lambda x: nk.rms_norm(x, held)))(put(x))
    assert found.dtype == BF16
    assert_close(np.asarray(found), reference.rms_norm(x, weight))


@SLOW_ON_THE_CPU
def test_a_traced_number_does_not_choose_the_dtype(put):
    found = jax.jit(nk.fuse(lambda scale, x: scale * x))(0.3, put(x := noise(9, BF16)))
    assert found.dtype == BF16
    assert_close(np.asarray(found), 0.3 * x.astype(F64))


def test_ops_keep_their_place_among_xlas_own(target, put):
    """Each step reads what XLA has just written, and XLA what it has."""
    x = noise((2048, 2048) if target == "cuda" else (3, 200))

    def step(x, _):
        return nk.add(jnp.flip(x, 0) * 0.5, x) + 1, None

    want = x.astype(F64)
    for _ in range(8):
        want = want[::-1] * 0.5 + want + 1
    assert_close(np.asarray(jax.jit(lambda x: jax.lax.scan(step, x, length=8)[0])(put(x))), want)


@SLOW_ON_THE_CPU
def test_rope_turns_its_gradient_back(device, put):
    x, tables = noise((2, 3, 2, 8)), nk.rope_tables(3, 8, device=device)
    found = jax.jit(jax.grad(lambda x: (nk.rope(x, *tables) ** 2).sum()))(put(x))
    assert_close(np.asarray(found), 2 * x)


@pytest.mark.parametrize("compiled", [jax.jit, lambda function: function], ids=["jit", "eager"])
@SLOW_ON_THE_CPU
def test_a_gradient_through_a_quantised_weight(device, put, compiled):
    x, weight = noise((3, 200)), nk.quantize_int8(nk.asarray(noise((200, 200), seed=1), device=device))
    found = compiled(jax.grad(lambda x: nk.linear(x, weight).sum()))(put(x))
    assert_close(np.asarray(found), np.ones((3, 200)) @ nk.to_numpy(nk.dequantize(weight)).astype(F64))


@SLOW_ON_THE_CPU
def test_packed_sequences(put):
    q, seqs = noise((5, 2, 8)), nk.Sequences([2, 3])
    found = jax.jit(lambda q: nk.attention(q, q, q, causal=True, seqs=seqs))(put(q))
    assert_close(np.asarray(found), reference.attention(q, q, q, causal=True, seqs=seqs))


def test_no_rows(put):
    x, gate, weight, eps = gated_arguments((0, 200))
    found = jax.jit(jax.grad(lambda weight: gated_norm(x, gate, weight, eps).sum()))(put(weight))
    assert np.asarray(found).tolist() == [0] * 200


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nk.rms_norm(x, x[0, :3]), nk.ShapeError, r"rms_norm: weight has shape \(3,\)"),
        (lambda x: nk.relu(x.astype("int32")), nk.DTypeError, "relu: x is int32"),
        (lambda x: nk.rms_norm(x, eps=x[0, 0]), ValueError, "rms_norm: eps is"),
        (lambda x: nk.relu(x, out=x), TypeError, "relu: out would be written"),
        (lambda x: nk.to_numpy(x), TypeError, "x is a JAX tracer"),
        (lambda x: jax.jvp(nk.relu, (x,), (x,)), TypeError, "forward-mode"),
        (jax.grad(lambda x: nk.sum(x)), TypeError, "sum: nkern has no gradient"),
        (jax.grad(lambda x: jax.grad(lambda x: nk.relu(x).sum())(x).sum()), TypeError, "relu_bwd: nkern has no"),
    ],
)
def test_mistakes_are_named_while_tracing(put, call, error, message):
    with pytest.raises(error, match=message):
        jax.jit(call)(put(noise((3, 200), F32)))
