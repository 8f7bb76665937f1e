// What a kernel calls on its operands. `j` counts a thread's quads; the template supplies `spot(j)` and `bits_of_x(j)`.

#include "primitives/task"
#include "primitives/maths"
#include "primitives/formats"
#include "primitives/integers"

#for x in [x for x in present if x.access == "vectors"]
#include "primitives/vectors"
#end

#if any(x.paired for x in present)
struct Pairs {
  a: vec4f,
  b: vec4f,
}
#end

#for x in [x for x in present if x.paired]
#include "primitives/pairs"
#end

#for x in [x for x in present if x.access not in ("vectors", "uniform") and not x.paired]
#include "primitives/memory"

fn load_${x.name}(j: u32) -> vec4f {
  return widen_${x.dtype}(bits_of_${x.name}(j));
}

// `v` as it would be after a store and a load. The zero keeps a compiler from cancelling the two.
fn rounded_as_${x.name}(v: vec4f) -> vec4f {
  return widen_${x.dtype}(low_bits(narrow_${x.dtype}(v).low | vec4u(task.zero)));
}
#end

// These two serve absent operands too.
#for x in operands
fn load_${x.name}_or(j: u32, fill: f32) -> vec4f {
  #if x.dtype
  return load_${x.name}(j);
  #else
  return vec4f(fill);
  #end
}

fn store_${x.name}(j: u32, v: vec4f) {
  #if x.dtype
  write_${x.name}(spot(j), narrow_${x.dtype}(v));
  #end
}
#end
