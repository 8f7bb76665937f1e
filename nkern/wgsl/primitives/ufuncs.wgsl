// NumPy's functions for fused kernels, with its results at 0, at infinities and outside their domains. Truth is 1 or 0.
// Each sum and product passes a barrier, so that a driver keeps the order in which the user wrote them.

const SIGN = vec4u(0x80000000u);
const INFINITY = vec4u(0x7f800000u);

fn bits_of(x: vec4f) -> vec4u {
  return bitcast<vec4u>(x);
}

fn size_of(x: vec4f) -> vec4u {
  return bits_of(x) & ~SIGN;
}

// WGSL has no constants for these.
fn special(bits: vec4u) -> vec4f {
  return bitcast<vec4f>(bits | vec4u(task.zero));
}

fn picked(condition: vec4<bool>, yes: vec4f, no: vec4f) -> vec4f {
  return bitcast<vec4f>(select(bits_of(no), bits_of(yes), condition));
}

// An integer that is ordered as the numbers are.
fn rank_of(x: vec4f) -> vec4i {
  return select(vec4i(size_of(x)), -vec4i(size_of(x)), bits_of(x) >= SIGN);
}

fn truth(holds: vec4<bool>, a: vec4f, b: vec4f) -> vec4f {
  return vec4f(holds & (max(size_of(a), size_of(b)) <= INFINITY));
}

fn np_add(a: vec4f, b: vec4f) -> vec4f {
  return opt_barrier(a + b);
}

fn np_subtract(a: vec4f, b: vec4f) -> vec4f {
  return opt_barrier(a - opt_barrier(b));
}

fn np_multiply(a: vec4f, b: vec4f) -> vec4f {
  return opt_barrier(a * b);
}

// WGSL defines no quotient by a number past 2**126, whose reciprocal is subnormal.
fn np_divide(a: vec4f, b: vec4f) -> vec4f {
  let scale = select(vec4f(1.0), vec4f(0.25), size_of(b) > vec4u(0x7e000000u));
  return opt_barrier(opt_barrier(a * scale) / opt_barrier(b * scale));
}

fn np_negative(x: vec4f) -> vec4f {
  return bitcast<vec4f>(bits_of(x) ^ SIGN);
}

fn np_absolute(x: vec4f) -> vec4f {
  return bitcast<vec4f>(size_of(x));
}

fn np_sign(x: vec4f) -> vec4f {
  return unless_nan(x, vec4f(sign(rank_of(x))));
}

fn np_less(a: vec4f, b: vec4f) -> vec4f {
  return truth(rank_of(a) < rank_of(b), a, b);
}

fn np_less_equal(a: vec4f, b: vec4f) -> vec4f {
  return truth(rank_of(a) <= rank_of(b), a, b);
}

fn np_equal(a: vec4f, b: vec4f) -> vec4f {
  return truth(rank_of(a) == rank_of(b), a, b);
}

fn np_where(condition: vec4f, yes: vec4f, no: vec4f) -> vec4f {
  return picked(size_of(condition) != vec4u(), yes, no);
}

fn np_maximum(a: vec4f, b: vec4f) -> vec4f {
  return unless_nan(a, unless_nan(b, picked(rank_of(a) < rank_of(b), b, a)));
}

fn np_minimum(a: vec4f, b: vec4f) -> vec4f {
  return unless_nan(a, unless_nan(b, picked(rank_of(a) > rank_of(b), b, a)));
}

fn np_sqrt(x: vec4f) -> vec4f {
  let root = picked(is_finite(x) & is_positive(x), opt_barrier(sqrt(x)), x);
  return picked(is_negative(x), vec4f(not_a_number()), root);
}

// Whether it is past the greatest number whose exponential is finite.
fn overflows_exp(x: vec4f) -> vec4<bool> {
  return bitcast<vec4i>(x) > vec4i(0x42b17217);
}

fn np_exp_of_negative(x: vec4f) -> vec4f {
  return unless_nan(x, exp(at_least_minus(x, 200.0)));
}

fn np_exp(x: vec4f) -> vec4f {
  return picked(overflows_exp(x) & !is_nan(x), special(INFINITY), np_exp_of_negative(x));
}

fn np_expm1(x: vec4f) -> vec4f {
  return picked(size_of(x) < bits_of(vec4f(20.0)), expm1(x), np_exp(x) - 1.0);
}

// A positive, finite number is `(1 + offset) * 2**exponent`, with the offset near 0.
struct Parts {
  exponent: vec4f,
  offset: vec4f,
}

fn parts_of(x: vec4f) -> Parts {
  let is_tiny = bits_of(x) < vec4u(0x00800000u);
  let bits = bitcast<vec4i>(picked(is_tiny, vec4f(bits_of(x)), x));
  let exponent = (bits - bitcast<i32>(sqrt(0.5f))) >> vec4u(23u);
  let near_one = bitcast<vec4f>(bits - (exponent << vec4u(23u)));
  return Parts(vec4f(exponent - select(vec4i(), vec4i(149), is_tiny)), opt_barrier(near_one - 1.0));
}

// The built-in one may be off by 5e-7 near 1.
fn np_log(x: vec4f) -> vec4f {
  let parts = parts_of(x);
  var y = picked(is_finite(x), parts.exponent * log(2.0) + log1p_near_zero(parts.offset), x);
  y = picked(size_of(x) == vec4u(), special(INFINITY | SIGN), y);
  return picked(is_negative(x), vec4f(not_a_number()), y);
}

fn np_log1p(x: vec4f) -> vec4f {
  return picked(size_of(x) < bits_of(vec4f(0.5)), log1p_near_zero(x), np_log(opt_barrier(1.0 + x)));
}

// The first 12 bits. A product of two such numbers is exact.
fn head_of(x: vec4f) -> vec4f {
  return bitcast<vec4f>(bits_of(x) & vec4u(0xfffff000u));
}

struct Log2 {
  head: vec4f,
  tail: vec4f,
}

// To some 30 bits, as the exponential in a power multiplies its argument's error. It is `2 atanh(s) / log(2)`.
fn long_log2(x: vec4f) -> Log2 {
  const GAIN = ${2 * fits.LOG2_E};
  const GAIN_HEAD = ${int(2048 * fits.LOG2_E) / 1024};
  let parts = parts_of(x);
  let f = parts.offset;
  let s = opt_barrier(f / (2.0 + f));
  let head = head_of(s);
  let missing = opt_barrier(opt_barrier(f - 2.0 * head) - head * head_of(f)) - head * opt_barrier(f - head_of(f));
  var series = vec4f();
  #for term in reversed(fits.ATANH_OVER_X[1:fits.ATANH_TERMS])
  series = (series + ${term}) * (s * s);
  #end
  let large = opt_barrier(head * GAIN_HEAD);
  let small = opt_barrier(head * (GAIN - GAIN_HEAD) + GAIN * (missing / (2.0 + f) + s * series));
  let total = head_of(parts.exponent + large);
  return Log2(total, opt_barrier(opt_barrier(opt_barrier(parts.exponent - total) + large) + small));
}

fn np_power(x: vec4f, y: vec4f) -> vec4f {
  let logarithm = long_log2(np_absolute(x));
  let near = clamped(y, 0x1p+40f);
  let large = opt_barrier(head_of(near) * logarithm.head);
  let small = opt_barrier(opt_barrier(near - head_of(near)) * logarithm.head + near * logarithm.tail);
  let whole = round(large + small);
  let scale = vec4i(clamp(whole, vec4f(-200.0), vec4f(200.0)));
  let fraction = clamp(opt_barrier(large - whole) + small, vec4f(-1.0), vec4f(1.0));
  let bits = bitcast<vec4i>(exp2(fraction));
  let exponent = (bits >> vec4u(23u)) + scale;
  var size = select(bitcast<vec4u>(bits + (scale << vec4u(23u))), vec4u(), exponent <= vec4i());
  size = select(size, INFINITY, exponent >= vec4i(255));
  let is_end = (size_of(x) == vec4u()) | !is_finite(x);
  size = select(size, select(vec4u(), INFINITY, is_finite(x) == is_negative(y)), is_end);
  let is_odd = fract(0.5 * near) == vec4f(0.5);
  var result = bitcast<vec4f>(size | select(vec4u(), bits_of(x) & SIGN, is_odd));
  result = picked(is_negative(x) & is_finite(x) & (floor(near) != near), vec4f(not_a_number()), result);
  let is_one = (size_of(y) == vec4u()) | (bits_of(x) == bits_of(vec4f(1.0)));
  return picked(is_one, vec4f(1.0), unless_nan(x, unless_nan(y, result)));
}

// The upper half of a product, where `a` has 24 bits.
fn high_product(a: vec4u, b: vec4u) -> vec4u {
  let half = vec4u(16u);
  let mask = vec4u(0xffffu);
  let middle = (a & mask) * (b >> half) + (((a & mask) * (b & mask)) >> half);
  return (a >> half) * (b >> half) + (middle >> half) + (((middle & mask) + (a >> half) * (b & mask)) >> half);
}

// 32 bits of 1 / pi, after `skipped` of them.
fn inverse_pi_from(skipped: vec4u) -> vec4u {
  var high = vec4u();
  var low = vec4u();
  #for i in range(len(fits.INVERSE_PI_WORDS) - 1)
  high = select(high, vec4u(${fits.INVERSE_PI_WORDS[i]}u), skipped / 32u == vec4u(${i}u));
  low = select(low, vec4u(${fits.INVERSE_PI_WORDS[i + 1]}u), skipped / 32u == vec4u(${i}u));
  #end
  return (high << (skipped % 32u)) | ((low >> vec4u(1u)) >> (31u - skipped % 32u));
}

// `sin(|x| + quarters * pi / 2)`. The built-in one is coarse, and defined only up to pi.
// The angle's share of a turn is worked out in 64 bits, as Payne and Hanek do, so that it may be of any size.
fn sine(x: vec4f, quarters: u32) -> vec4f {
  let is_small = size_of(x) < bits_of(vec4f(0.5));
  let significand = (bits_of(x) & vec4u(0x7fffffu)) | vec4u(0x800000u);
  let skipped = max(size_of(x) >> vec4u(23u), vec4u(126u)) - 119u;
  let second = inverse_pi_from(skipped + 32u);
  let low = significand * second + high_product(significand, inverse_pi_from(skipped + 64u));
  let carry = vec4u(low < significand * second);
  let turn = significand * inverse_pi_from(skipped) + high_product(significand, second) + carry + (quarters << 30u);
  let half_turn = (turn + 0x40000000u) & SIGN;
  let rest = bitcast<vec4i>(turn - half_turn);
  let flip = bitcast<vec4u>(rest >> vec4u(31u));
  let distance = (vec4f(bitcast<vec4u>(rest) ^ flip) + vec4f(low ^ flip) * 0x1p-32f) * (6.283185307179586 * 0x1p-32);
  let far = bitcast<vec4f>(bits_of(distance) ^ (flip & SIGN) ^ half_turn);
  let r = picked(is_small, f32(quarters) * 1.5707963267948966 + select(abs(x), -abs(x), quarters == 1u), far);
  var series = vec4f();
  #for term in reversed(fits.SIN_OVER_X[:fits.SIN_TERMS])
  series = series * (r * r) + ${term};
  #end
  return picked(is_finite(x), r * series, vec4f(not_a_number()));
}

fn np_sin(x: vec4f) -> vec4f {
  return bitcast<vec4f>(bits_of(sine(x, 0u)) ^ (bits_of(x) & SIGN));
}

fn np_cos(x: vec4f) -> vec4f {
  return picked(size_of(x) < bits_of(vec4f(0x1p-12f)), vec4f(1.0), sine(x, 1u));
}
