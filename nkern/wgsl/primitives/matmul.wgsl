// What the matmul templates share: which part of `y` a workgroup has, and how its sums get there.
// x is (task.m, task.k) and the weight is (task.n, task.k). The template supplies HEIGHT and WIDTH.

#include "primitives/weights"
#include "primitives/epilogue"

// HEIGHT x WIDTH sums from (m, n), over the terms from `first` to `stop`.
struct Share {
  m: u32,
  n: u32,
  first: u32,
  stop: u32,
}

// Each split along K writes a `y` of its own.
var<private> first_place: vec4u;

fn share_of(group: u32) -> Share {
  var tile = vec3u(group, 0u, 0u);
  var outer = vec2u();
  if (group >= task.tiles_across) {
    let band = group / task.tiles_across;
    tile = vec3u(group % task.tiles_across, band % task.tiles_down, band / task.tiles_down);
    outer = tile.zz / vec2u(task.heads, task.matrices);
    matrix = tile.z % task.matrices;
    batch = matrix / task.heads;
    first_place = vec4u(tile.z * task.m, tile.z, outer);
  }
  let first = outer.y * task.terms;
  return Share(tile.y * HEIGHT, tile.x * WIDTH, first, min(first + task.terms, task.k));
}

// The quad that starts at term `k`, with zeros past the last. Both factors need them: 0 * NaN is NaN.
fn within(k: u32, quad: vec4f) -> vec4f {
  return select(vec4f(), quad, k + COMPONENTS < vec4u(task.k));
}

#for name in ("bias", "residual", "y")
fn bits_of_${name}(j: u32) -> Bits {
  return read_${name}(here, 0u);
}
#end

fn emit(m: u32, n: u32, sums: vec4f) {
  if (m < task.m && n < task.n) {
    here = Spot(Place(first_place + vec4u(m, 0u, 0u, 0u)), n, min(task.n - n, 4u));
    // A sum that takes several dispatches goes on from what the last one left.
    epilogue(0u, sums${" + load_y(0u)" if resumes else ""});
  }
}
