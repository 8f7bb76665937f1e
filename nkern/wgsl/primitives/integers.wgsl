// Casts between integers and floats. WGSL has no 64-bit integers, and leaves the rounding of its own casts open.

fn negated_where(negative: vec4<bool>, n: Bits) -> Bits {
  let high = ~n.high + vec4u(n.low == vec4u());
  return Bits(select(n.low, ~n.low + 1u, negative), select(n.high, high, negative));
}

// To nearest even. Or, on the way to 16 bits, `to_odd`: two roundings to nearest can differ from one.
fn from_integer(n: Bits, to_odd: bool) -> vec4f {
  let negative = n.high >= vec4u(0x80000000u);
  let size = negated_where(negative, n);
  let long = size.high != vec4u();
  let upper = select(size.low, size.high, long);
  let lower = select(vec4u(), size.low, long);
  let shift = countLeadingZeros(upper | vec4u(1u));
  let top = (upper << shift) | ((lower >> vec4u(1u)) >> (31u - shift)) | vec4u((lower << shift) != vec4u());
  let kept = top >> vec4u(8u);
  let dropped = top & vec4u(0xffu);
  let nearest = kept + vec4u(dropped + (kept & vec4u(1u)) > vec4u(0x80u));
  let significand = select(nearest, kept | vec4u(dropped != vec4u()), to_odd);
  // The significand's leading bit adds one to the exponent.
  let exponent = select(vec4u(126u + 31u), vec4u(126u + 63u), long) - shift;
  let bits = ((exponent << vec4u(23u)) + significand) | (n.high & vec4u(0x80000000u));
  return bitcast<vec4f>(select(bits, vec4u(), upper == vec4u()));
}

// The whole part, saturated at the ends of a signed integer of `width` bits. NaN gives 0.
fn to_signed(x: vec4f, width: u32) -> Bits {
  let bits = select(bitcast<vec4u>(x), vec4u(), is_nan(x));
  let negative = bits >= vec4u(0x80000000u);
  let exponent = (bits >> vec4u(23u)) & vec4u(0xffu);
  let top = select((bits << vec4u(8u)) | vec4u(0x80000000u), vec4u(), exponent < vec4u(127u));
  // Shifts are taken modulo 32, so this serves either word.
  let shift = (127u + 63u - exponent) & vec4u(31u);
  let long = exponent > vec4u(127u + 31u);
  let low = select(top >> shift, (top << vec4u(1u)) << (31u - shift), long);
  let whole = negated_where(negative, Bits(low, select(vec4u(), top >> shift, long)));
  let end = select(vec4u(0x7fffffffu), vec4u(0x80000000u), negative);
  let beyond = exponent >= vec4u(127u + width - 1u);
  let low_end = select(end, select(vec4u(0xffffffffu), vec4u(), negative), width == 64u);
  return Bits(select(whole.low, low_end, beyond), select(whole.high, end, beyond));
}

#for dtype in ("uint8", "int32", "int64")
fn widen_${dtype}(n: Bits) -> vec4f {
  return ${"vec4f(n.low)" if dtype == "uint8" else "from_integer(n, false)"};
}
#end

fn narrow_int64(x: vec4f) -> Bits {
  return to_signed(x, 64u);
}

fn narrow_int32(x: vec4f) -> Bits {
  return sign_extended(to_signed(x, 32u).low);
}

fn narrow_uint8(x: vec4f) -> Bits {
  return low_bits(vec4u(clamp(bitcast<vec4i>(narrow_int32(x).low), vec4i(0), vec4i(255))));
}
