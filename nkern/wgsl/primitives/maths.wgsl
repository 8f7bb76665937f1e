// Drivers assume that there are no NaNs or infinities and that arithmetic is associative. These work on bits, which
// they respect. An infinity may pass through a sum or a product, but is never compared, divided by or given to `exp`.

const HIGHEST = 0x1.fffffep+127f;
const NEGATIVE_INFINITY_BITS = vec4u(0xff800000u);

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
fn opt_barrier(x: vec4f) -> vec4f {
  return bitcast<vec4f>(bitcast<vec4u>(x) + task.zero);
}

// It may not be a constant in WGSL.
fn not_a_number() -> f32 {
  return bitcast<f32>(0x7fc00000u | task.zero);
}

fn is_positive(x: vec4f) -> vec4<bool> {
  return bitcast<vec4i>(x) > vec4i();
}

fn is_negative(x: vec4f) -> vec4<bool> {
  return bitcast<vec4u>(x) > vec4u(0x80000000u);
}

// `min(abs(x), limit)`, and `limit` for NaN.
fn size_within(x: vec4f, limit: f32) -> vec4f {
  return bitcast<vec4f>(min(bitcast<vec4u>(x) & vec4u(0x7fffffffu), vec4u(bitcast<u32>(limit))));
}

// `max(x, -limit)`. A NaN may become `-limit`.
fn at_least_minus(x: vec4f, limit: f32) -> vec4f {
  return bitcast<vec4f>(min(bitcast<vec4u>(x), vec4u(bitcast<u32>(-limit))));
}

// `clamp(x, -limit, limit)`.
fn clamped(x: vec4f, limit: f32) -> vec4f {
  return bitcast<vec4f>(min(bitcast<vec4i>(at_least_minus(x, limit)), vec4i(bitcast<i32>(limit))));
}

// With -HIGHEST for -inf. The number that it displaces moves up a step.
fn with_floor(x: vec4f) -> vec4f {
  let bits = bitcast<vec4u>(x);
  return bitcast<vec4f>(bits - vec4u(NEGATIVE_INFINITY_BITS - bits < vec4u(2u)));
}

// The ends of some numbers' bits, which give their greatest and any NaN in three integer steps each.
struct Extremes {
  signed_max: vec4i,
  unsigned_min: vec4u,
  unsigned_max: vec4u,
}

const NO_EXTREMES = Extremes(vec4i(-0x800000), NEGATIVE_INFINITY_BITS, vec4u());

fn with_terms(old: Extremes, x: vec4f) -> Extremes {
  let bits = bitcast<vec4u>(x);
  return Extremes(max(old.signed_max, bitcast<vec4i>(x)), min(old.unsigned_min, bits), max(old.unsigned_max, bits));
}

// At least -HIGHEST. A NaN counts as +inf, which spoils a row just as well.
fn peaks_of(ends: Extremes) -> vec4f {
  let greatest = select(ends.unsigned_min, bitcast<vec4u>(ends.signed_max), ends.signed_max >= vec4i());
  let has_nan = (ends.signed_max > vec4i(0x7f800000)) | (ends.unsigned_max > NEGATIVE_INFINITY_BITS);
  return at_least_minus(bitcast<vec4f>(select(greatest, vec4u(0x7f800000u), has_nan)), HIGHEST);
}

// `exp(x - peak)`, for an x that is at most the peak.
fn mass_of(x: vec4f, peak: f32) -> vec4f {
  return exp(at_least_minus(x - peak, 200.0));
}

// `result`, but NaN for a row that has a NaN or +inf, or only -inf.
fn if_peaked(peak: f32, mass: f32, result: f32) -> f32 {
  return select(not_a_number(), result, is_finite(vec4f(peak)).x & is_positive(vec4f(mass)).x);
}

// `exp(-abs(x))`, which is 0 for NaN.
fn decay(x: vec4f) -> vec4f {
  return exp(-size_within(x, 200.0));
}

// `1 / sqrt(squares)`, but NaN if they overflowed: 0 would pass for a result.
fn norm_scale(squares: f32) -> f32 {
  return select(not_a_number(), inverseSqrt(squares), is_finite(vec4f(squares)).x);
}

// For x up to 88.
fn expm1(any: vec4f) -> vec4f {
  let x = clamped(any, 88.0);
  var series = vec4f(${fits.EXPM1_OVER_X[-1]});
  #for term in reversed(fits.EXPM1_OVER_X[:-1])
  series = series * x + ${term};
  #end
  return select(exp(x) - 1.0, x * series, abs(x) < vec4f(${fits.EXPM1_REACH}));
}

// log(1 + x), for x from -1/2 to 1.
fn log1p_near_zero(x: vec4f) -> vec4f {
  let s = x / (2.0 + x);
  var series = vec4f();
  #for term in reversed(fits.ATANH_OVER_X[:fits.ATANH_TERMS])
  series = series * s * s + ${term};
  #end
  return 2.0 * s * series;
}

// For a positive, normal x. The built-in one may be off by 5e-7 near 1.
fn precise_log(x: f32) -> f32 {
  let exponent = (bitcast<i32>(x * sqrt(0.5)) >> 23u) - 126;
  let near_one = bitcast<f32>(bitcast<i32>(x) - (exponent << 23u));
  return f32(exponent) * log(2.0) + log1p_near_zero(opt_barrier(vec4f(near_one - 1.0))).x;
}

// Phi(-a), for a >= 0.
fn normal_tail(a: vec4f) -> vec4f {
  var exponent = vec4f(${fits.LOG2_NORMAL_TAIL[-1]});
  #for term in reversed(fits.LOG2_NORMAL_TAIL[:-1])
  exponent = exponent * a + ${term};
  #end
  return exp2(exponent);
}
