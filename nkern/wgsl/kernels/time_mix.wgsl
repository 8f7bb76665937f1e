// RWKV's time mixes and their gradients, each for one token. With heads, a backward pass scans `state_` and `d_state_`
// in the template of heads, and then has that of chunks call `terms_` and `gradients_`.

#if version == 4
#include "kernels/activation"

// The past is `num` and `den`, each times e^(peak + rest). `rest` is what rounding took from `peak`, without which
// a small decay would be lost beside a large key.
var<private> num: vec4f;
var<private> den: vec4f;
var<private> peak: vec4f;
var<private> rest: vec4f;

// Of the past and of a new value, if the past outweighs it by e^lead. The greater of the two is 1.
struct Weights {
  old: vec4f,
  fresh: vec4f,
}

fn weights(lead: vec4f) -> Weights {
  let lesser = unless_nan(lead, decay(lead));
  return Weights(select(lesser, vec4f(1.0), is_positive(lead)), select(vec4f(1.0), lesser, is_positive(lead)));
}

fn mean_weights(k: vec4f, u: vec4f) -> Weights {
  return weights(opt_barrier(opt_barrier(peak - k) - u) + rest);
}

fn state_v4(k: vec4f, v: vec4f, w: vec4f) -> Weights {
  let fall = opt_barrier(rest + w);
  let lead = opt_barrier(peak - k) + fall;
  let next = weights(lead);
  let decayed = opt_barrier(peak + fall);
  let lost = opt_barrier(peak - decayed) + fall;
  num = next.old * num + next.fresh * v;
  den = next.old * den + next.fresh;
  rest = select(vec4f(), lost, is_positive(lead) & (abs(lost) < vec4f(1.0)));
  peak = unless_nan(lead, select(k, decayed, is_positive(lead)));
  return next;
}

fn time_mix_v4(r: vec4f, k: vec4f, v: vec4f, w: vec4f, u: vec4f) -> vec4f {
  let now = mean_weights(k, u);
  let mean = (now.old * num + now.fresh * v) / (now.old * den + now.fresh);
  state_v4(k, v, w);
  return curve(r) * mean;
}

// Of the `num` and `den` after the token. The peaks cancel from y, so they count as constants.
var<private> d_num: vec4f;
var<private> d_den: vec4f;

// From the state before the token, which it spoils.
fn gradients_v4(grad: vec4f, r: vec4f, k: vec4f, v: vec4f, w: vec4f, u: vec4f) -> array<vec4f, 5> {
  let now = mean_weights(k, u);
  let total = now.old * den + now.fresh;
  let mean = (now.old * num + now.fresh * v) / total;
  let share = grad * curve(r) / total;
  let d_u = share * now.fresh * now.old * (den * v - num) / total;
  let both = d_num * num + d_den * den;
  let next = state_v4(k, v, w);
  let d_k = d_u + next.fresh * (d_num * v + d_den);
  let d_v = share * now.fresh + next.fresh * d_num;
  d_num = next.old * d_num + now.old * share;
  d_den = next.old * d_den - now.old * share * mean;
  return array(gradient(r, grad * mean), d_k, d_v, next.old * both, d_u);
}

#else

// This thread's part of sum_i x[i] S[i,j].
#for name in ("r", "k", "a", "b")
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

// Times e^w, which a time mix takes as e^w - 1: near 1 it would be rounded the same way at every token, and a long
// memory would drift. That is 0 for a strong decay, though, whose gradient must be small and not nothing.
fn decay_of(w: vec4f) -> vec4f {
  #if kernel.startswith("time_mix")
  return unless_nan(w, expm1(w));
  #else
  return unless_nan(w, select(exp(at_least_minus(w, 200.0)), 1.0 + expm1(w), size_within(w, 1.0) < vec4f(0.5)));
  #end
}

fn decayed(row: vec4f, by: f32) -> vec4f {
  return ${"fma(vec4f(by), row, row)" if kernel.startswith("time_mix") else "by * row"};
}

// A scan gives the board on which the parts of its result are posted. The gradient of the state gives `d_v`.

#for f in [("time_mix_v6", "r", "k", "v"), ("d_state_v6", "k", "r", "grad")]
fn ${f[0]}(t: u32) -> u32 {
  let value = ${f[3]}_tokens[t * VALUE_THREADS + rank];
  let past = ${f[1]}_times_state(t);
  var bonus = 0.0;
  for (var q = 0u; q < QUADS; q++) {
    let key = rows_of_${f[2]}(t, q);
    let by = rows_of_log_decay(t, q);
    let terms = rows_of_${f[1]}(t, q) * rows_of_first(t, q) * key;
    for (var i = 0u; i < 4u; i++) {
      bonus += select(0.0, terms[i], has_row(4u * q + i));
      state[4u * q + i] = fma(vec4f(key[i]), value, decayed(state[4u * q + i], by[i]));
    }
  }
  post(t % 2u, select(vec4f(), past + bonus * value, has_row(0u)));
  return t % 2u;
}
#end

fn state_v6(t: u32) -> u32 {
  let v = v_tokens[t * VALUE_THREADS + rank];
  for (var q = 0u; q < QUADS; q++) {
    let k = rows_of_k(t, q);
    let by = rows_of_log_decay(t, q);
    for (var i = 0u; i < 4u; i++) {
      state[4u * q + i] = fma(vec4f(k[i]), v, decayed(state[4u * q + i], by[i]));
    }
  }
  return 0u;
}

// Of `v`, and of `grad`.
fn terms_v6(x: Token) -> Terms {
  return Terms(array(x.k), array(x.r));
}

fn gradients_v6(dots: Dots, x: Token) -> Token {
  let now = dots.now[0];
  let d_r = dots.past[0] + x.first * x.k * now;
  return Token(d_r, dots.future[0] + x.first * x.r * now, x.decay * dots.both, x.r * x.k * now);
}

// Version 7's sum over the keys that goes back into the state, or its gradient.
var<private> z: vec4f;

fn time_mix_v7(t: u32) -> u32 {
  advance_v7(t, 0u);
  post(1u, r_times_state(t));
  return 1u;
}

fn state_v7(t: u32) -> u32 {
  advance_v7(t, t % 2u);
  return 0u;
}

fn advance_v7(t: u32, board: u32) {
  post(board, a_times_state(t));
  z = sum_of_bands(board);
  let v = v_tokens[t * VALUE_THREADS + rank];
  for (var q = 0u; q < QUADS; q++) {
    let k = rows_of_k(t, q);
    let b = rows_of_b(t, q);
    let by = rows_of_log_decay(t, q);
    for (var i = 0u; i < 4u; i++) {
      state[4u * q + i] = fma(vec4f(k[i]), v, fma(vec4f(b[i]), z, decayed(state[4u * q + i], by[i])));
    }
  }
}

fn d_state_v7(t: u32) -> u32 {
  let grad = grad_tokens[t * VALUE_THREADS + rank];
  for (var q = 0u; q < QUADS; q++) {
    let r = rows_of_r(t, q);
    for (var i = 0u; i < 4u; i++) {
      state[4u * q + i] = fma(vec4f(r[i]), grad, state[4u * q + i]);
    }
  }
  post(0u, b_times_state(t));
  z = sum_of_bands(0u);
  let d_v = k_times_state(t);
  for (var q = 0u; q < QUADS; q++) {
    let a = rows_of_a(t, q);
    let by = rows_of_log_decay(t, q);
    for (var i = 0u; i < 4u; i++) {
      state[4u * q + i] = fma(vec4f(a[i]), z, decayed(state[4u * q + i], by[i]));
    }
  }
  post(1u, d_v);
  return 1u;
}

// Of `v` and `z`, and of `grad` and `d_z`.
fn terms_v7(x: Token) -> Terms {
  return Terms(array(x.k, x.b), array(x.decay * x.r, x.a));
}

fn gradients_v7(dots: Dots, x: Token) -> Token {
  let d_r = x.decay * dots.past[0] + x.k * dots.now[0] + x.b * dots.now[1];
  let d_log_decay = x.decay * (dots.both + x.r * dots.past[0]);
  return Token(d_r, dots.future[0] + x.r * dots.now[0], d_log_decay, dots.past[1], dots.future[1] + x.r * dots.now[1]);
}

#end
