// The token shift.

fn token_shift(x: vec4f, previous: vec4f, mix: vec4f) -> vec4f {
  return mix * x + opt_barrier(1.0 - mix) * previous;
}
