// The token shift and its gradient.

fn token_shift(x: vec4f, previous: vec4f, mix: vec4f) -> vec4f {
  return mix * x + opt_barrier(1.0 - mix) * previous;
}

// The gradients of `x`, `previous` and `mix`.
fn token_shift_bwd(grad: vec4f, x: vec4f, previous: vec4f, mix: vec4f) -> array<vec4f, 3> {
  return array(mix * grad, opt_barrier(1.0 - mix) * grad, opt_barrier(x - previous) * grad);
}
