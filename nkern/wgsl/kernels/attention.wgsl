// Attention's mathematics, on quads of scores. No infinity stands for a hidden key, as drivers assume there are none.

#include "kernels/activation"

const HIDDEN = -HIGHEST;
// The first peak of every row: a step above HIDDEN, so that a hidden key's weight is 0 even where none is seen.
const LEAST = -0x1.fffffcp+127f;

// Rounded here for good: merged with the subtraction of the peak, a huge score would not cancel with itself.
fn score(dots: vec4f) -> vec4f {
  #if capped
  let ratio = dots * task.scale / task.softcap;
  return opt_barrier(unless_nan(ratio, task.softcap * tanh(ratio)));
  #else
  return opt_barrier(dots * task.scale);
  #end
}

// Of a score in its dot product.
fn slope(scores: vec4f) -> vec4f {
  #if capped
  let ratio = scores / task.softcap;
  return task.scale * (1.0 - ratio * ratio);
  #else
  return vec4f(task.scale);
  #end
}

fn weight(scores: vec4f, peak: vec4f) -> vec4f {
  let gap = scores - peak;
  return unless_nan(gap, decay(gap));
}

fn share_of(mass: vec4f) -> vec4f {
  return unless_nan(mass, select(vec4f(), 1.0 / mass, is_positive(mass)));
}

fn log_sum_exp(peak: f32, mass: f32) -> vec4f {
  let none = bitcast<vec4f>(NEGATIVE_INFINITY_BITS | vec4u(task.zero));
  return unless_nan(vec4f(mass), select(none, vec4f(peak + precise_log(mass)), is_positive(vec4f(mass))));
}
