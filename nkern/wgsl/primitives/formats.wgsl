// Conversions between float32 and stored elements.

// Four elements as they are stored, one to a component. Integers are extended to 64 bits.
struct Bits {
  low: vec4u,
  high: vec4u,
}

fn low_bits(low: vec4u) -> Bits {
  return Bits(low, vec4u());
}

fn sign_extended(low: vec4u) -> Bits {
  return Bits(low, bitcast<vec4u>(bitcast<vec4i>(low) >> vec4u(31u)));
}

// Components, to and from the words that they share in memory.

fn unpack_32(words: vec4u) -> vec4u {
  return words;
}

fn pack_32(components: vec4u) -> vec4u {
  return components;
}

fn unpack_16(words: vec2u) -> vec4u {
  return vec4u(words.x & 0xffffu, words.x >> 16u, words.y & 0xffffu, words.y >> 16u);
}

fn pack_16(components: vec4u) -> vec2u {
  return components.xz | (components.yw << vec2u(16u));
}

fn unpack_8(word: u32) -> vec4u {
  return (vec4u(word) >> (8u * COMPONENTS)) & vec4u(0xffu);
}

fn pack_8(components: vec4u) -> u32 {
  return dot(components & vec4u(0xffu), vec4u(1u) << (8u * COMPONENTS));
}

fn widen_float32(bits: Bits) -> vec4f {
  return bitcast<vec4f>(bits.low);
}

fn narrow_float32(x: vec4f) -> Bits {
  return low_bits(bitcast<vec4u>(x));
}

fn widen_bfloat16(bits: Bits) -> vec4f {
  return bitcast<vec4f>(bits.low << vec4u(16u));
}

// GPUs have multipliers to spare beside their shifts and masks, and `task.zero` keeps these two products from being those.
fn narrow_bfloat16(x: vec4f) -> Bits {
  let is_number = bitcast<vec4u>(x) * (2u + task.zero) <= vec4u(0xff000000u);
  let bits = select(vec4u(0x7fc00000u), bitcast<vec4u>(x), is_number);
  let last_kept = (bits * (0x8000u + task.zero)) >> vec4u(31u);
  return low_bits((bits + 0x7fffu + last_kept) >> vec4u(16u));
}

fn unpack_bfloat16(words: vec2u) -> vec4f {
  return bitcast<vec4f>(vec4u(words << vec2u(16u), words & vec2u(0xffff0000u)).xzyw);
}

fn unpack_float16(words: vec2u) -> vec4f {
  return vec4f(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn widen_float16(bits: Bits) -> vec4f {
  return unpack_float16(pack_16(bits.low));
}

fn narrow_float16(x: vec4f) -> Bits {
  #if packs_halves
  return low_bits(unpack_16(vec2u(pack2x16float(x.xy), pack2x16float(x.zw))));
  #else
  let bits = bitcast<vec4u>(x);
  let size = bits & vec4u(0x7fffffffu);
  let normal = (size - 0x38000000u + 0xfffu + ((size >> vec4u(13u)) & vec4u(1u))) >> vec4u(13u);
  // Beside 0.5, a float32's last place is a half's least step.
  let subnormal = bitcast<vec4u>(bitcast<vec4f>(size) + 0.5) & vec4u(0x7ffu);
  let finite = select(min(normal, vec4u(0x7c00u)), subnormal, size < vec4u(0x38800000u));
  return low_bits(select(finite, vec4u(0x7e00u), is_nan(x)) | ((bits >> vec4u(16u)) & vec4u(0x8000u)));
  #end
}
