// Attention's mathematics, on quads of scores. No infinity stands for a hidden key, as drivers assume there are none.

#include "kernels/activation"

const HIDDEN = -HIGHEST;
// The first peak of every row: a step above HIDDEN, so that a hidden key's weight is 0 even where none is seen.
const LEAST = -0x1.fffffcp+127f;

// Rounded here for good: merged with the subtraction of the peak, a huge score would not cancel with itself.
fn score(dots: vec4f) -> vec4f {
  var scores = dots * task.scale;
  // Zeros need no cap. Given a condition on uniforms alone, Mesa 22 may compile the shader again for every dispatch.
  if ((task.softcap > 0.0) & any(bitcast<vec4u>(scores) != vec4u())) {
    scores = unless_nan(scores, task.softcap * tanh(scores * task.over_softcap));
  }
  return opt_barrier(scores);
}

// Of a score in its dot product. Without a cap, `task.softcap` and its reciprocal are both 0.
fn slope(scores: vec4f) -> vec4f {
  let ratio = scores * task.over_softcap;
  return task.scale * (1.0 - ratio * ratio);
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
