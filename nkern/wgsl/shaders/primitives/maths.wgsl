// Drivers assume that there are no NaNs and that arithmetic is associative. These work on bits, which they respect.

fn is_nan(x: vec4f) -> vec4<bool> {
  return (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) > vec4u(0x7f800000u);
}

fn is_finite(x: vec4f) -> vec4<bool> {
  return (bitcast<vec4u>(x) & vec4u(0x7fffffffu)) < vec4u(0x7f800000u);
}

fn unless_nan(x: vec4f, result: vec4f) -> vec4f {
  return bitcast<vec4f>(select(bitcast<vec4u>(result), bitcast<vec4u>(x), is_nan(x)));
}

// `x` as it was rounded, which a compiler can no longer merge with the arithmetic that follows.
fn settled(x: vec4f) -> vec4f {
  return bitcast<vec4f>(bitcast<vec4u>(x) + task.zero);
}

// Neither may be a constant in WGSL.
fn infinity() -> f32 {
  return bitcast<f32>(0x7f800000u | task.zero);
}

fn not_a_number() -> f32 {
  return bitcast<f32>(0x7fc00000u | task.zero);
}

fn expm1(x: vec4f) -> vec4f {
  var series = vec4f(${fits.EXPM1_OVER_X[-1]});
  #for term in reversed(fits.EXPM1_OVER_X[:-1])
  series = series * x + ${term};
  #end
  return select(exp(x) - 1.0, x * series, abs(x) < vec4f(${fits.EXPM1_REACH}));
}

// Phi(-a), for a >= 0.
fn normal_tail(a: vec4f) -> vec4f {
  var exponent = vec4f(${fits.LOG2_NORMAL_TAIL[-1]});
  #for term in reversed(fits.LOG2_NORMAL_TAIL[:-1])
  exponent = exponent * a + ${term};
  #end
  return exp2(exponent);
}
