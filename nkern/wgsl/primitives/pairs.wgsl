// How four pairs of a paired operand, `x`, are read and written. Aligned neighbours move in words of 16 bytes.

#if x.access == "interleaved"

@group(0) @binding(${present.index(x) + 1})
var<storage, ${"read_write" if x.writable else "read"}> ${x.name}_memory: array<vec4u>;

fn word_of_${x.name}(at: Spot) -> u32 {
  return row_start(task.${x.name}, at.place) / ${128 // x.bits}u + at.column / ${64 // x.bits}u;
}

fn read_pairs_${x.name}(at: Spot) -> Pairs {
  let i = word_of_${x.name}(at);
  let first = ${x.name}_memory[i];
  #if x.bits == 16
  let a = first & vec4u(0xffffu);
  let b = first >> vec4u(16u);
  #else
  let second = ${x.name}_memory[i + 1u];
  let a = vec4u(first.xz, second.xz);
  let b = vec4u(first.yw, second.yw);
  #end
  return Pairs(widen_${x.dtype}(low_bits(a)), widen_${x.dtype}(low_bits(b)));
}

fn write_pairs_${x.name}(at: Spot, a: Bits, b: Bits) {
  let i = word_of_${x.name}(at);
  if (at.count > 0u) {
    #if x.bits == 16
    ${x.name}_memory[i] = a.low | (b.low << vec4u(16u));
    #else
    ${x.name}_memory[i] = vec4u(a.low.xy, b.low.xy).xzyw;
    ${x.name}_memory[i + 1u] = vec4u(a.low.zw, b.low.zw).xzyw;
    #end
  }
}

#else

#include "primitives/memory"

fn read_pairs_${x.name}(at: Spot) -> Pairs {
  return Pairs(widen_${x.dtype}(read_${x.name}(at, 0u)), widen_${x.dtype}(read_${x.name}(at, task.${x.name}.pitch)));
}

fn write_pairs_${x.name}(at: Spot, a: Bits, b: Bits) {
  write_at_${x.name}(at, 0u, a);
  write_at_${x.name}(at, task.${x.name}.pitch, b);
}

#end

fn store_pairs_${x.name}(j: u32, a: vec4f, b: vec4f) {
  write_pairs_${x.name}(spot(j), narrow_${x.dtype}(a), narrow_${x.dtype}(b));
}
