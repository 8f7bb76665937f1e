// RWKV's time mixes, each for one token.

#if version == 4
#include "kernels/activation"

// The past is `num` and `den`, each times e^(peak + rest). `rest` is what rounding took from `peak`, without which
// a small decay would be lost beside a large key.
var<private> num: vec4f;
var<private> den: vec4f;
var<private> peak: vec4f;
var<private> rest: vec4f;

// `num` and `den` with `v` added, if the past outweighs it by e^lead. The greater of the two weights is 1.
fn merged(lead: vec4f, v: vec4f) -> array<vec4f, 2> {
  let lesser = unless_nan(lead, decay(lead));
  let past = select(lesser, vec4f(1.0), is_positive(lead));
  let now = select(vec4f(1.0), lesser, is_positive(lead));
  return array(past * num + now * v, past * den + now);
}

fn time_mix_v4(r: vec4f, k: vec4f, v: vec4f, w: vec4f, u: vec4f) -> vec4f {
  let gap = opt_barrier(peak - k);
  let mean = merged(opt_barrier(gap - u) + rest, v);

  let fall = opt_barrier(rest + w);
  let lead = gap + fall;
  let next = merged(lead, v);
  let decayed = opt_barrier(peak + fall);
  let lost = opt_barrier(peak - decayed) + fall;
  num = next[0];
  den = next[1];
  rest = select(vec4f(), lost, is_positive(lead) & (abs(lost) < vec4f(1.0)));
  peak = unless_nan(lead, select(k, decayed, is_positive(lead)));
  return curve(r) * (mean[0] / mean[1]);
}

#else

// This thread's part of sum_i x[i] S[i,j].
#for name in ("r", "a")
fn ${name}_times_state(t: u32) -> vec4f {
  var total = vec4f();
  for (var q = 0u; q < QUADS; q++) {
    let x = rows_of_${name}(t, q);
    for (var i = 0u; i < 4u; i++) {
      total = select(total, total + x[i] * state[4u * q + i], has_row(4u * q + i));
    }
  }
  return total;
}
#end

// `loss` is e^w - 1. Near 1, e^w itself would be rounded the same way at every token, and a long memory would drift.
fn decayed(row: vec4f, loss: f32) -> vec4f {
  return fma(vec4f(loss), row, row);
}

// Both give the board on which the parts of y[j] are posted.

fn time_mix_v6(t: u32) -> u32 {
  let v = v_tokens[t * VALUE_THREADS + rank];
  let past = r_times_state(t);
  var bonus = 0.0;
  for (var q = 0u; q < QUADS; q++) {
    let k = rows_of_k(t, q);
    let loss = rows_of_log_decay(t, q);
    let terms = rows_of_r(t, q) * rows_of_first(t, q) * k;
    for (var i = 0u; i < 4u; i++) {
      bonus += select(0.0, terms[i], has_row(4u * q + i));
      state[4u * q + i] = fma(vec4f(k[i]), v, decayed(state[4u * q + i], loss[i]));
    }
  }
  post(t % 2u, select(vec4f(), past + bonus * v, has_row(0u)));
  return t % 2u;
}

fn time_mix_v7(t: u32) -> u32 {
  post(0u, a_times_state(t));
  let z = sum_of_bands(0u);
  let v = v_tokens[t * VALUE_THREADS + rank];
  for (var q = 0u; q < QUADS; q++) {
    let k = rows_of_k(t, q);
    let b = rows_of_b(t, q);
    let loss = rows_of_log_decay(t, q);
    for (var i = 0u; i < 4u; i++) {
      state[4u * q + i] = fma(vec4f(k[i]), v, fma(vec4f(b[i]), z, decayed(state[4u * q + i], loss[i])));
    }
  }
  post(1u, r_times_state(t));
  return 1u;
}

#end
