// Calls `kernel(j)` for each of a thread's quads. All the loads go first, so that they are in flight together.

#include "primitives/operands"
#include "kernels/" + kernel.partition(".")[0]

const THREADS = ${threads}u;
const QUADS = ${quads}u;

var<private> thread: u32;
var<private> spots: array<Spot, QUADS>;

fn spot(j: u32) -> Spot {
  return spots[j];
}

#if "across" in numbers
#include "primitives/columns"
#end

#for x in [x for x in present if not x.written]
#if x.paired
var<private> ${x.name}_held: array<Pairs, QUADS>;

fn load_pairs_${x.name}(j: u32) -> Pairs {
  return ${x.name}_held[j];
}
#else
var<private> ${x.name}_held: array<Bits, QUADS>;

fn bits_of_${x.name}(j: u32) -> Bits {
  return ${x.name}_held[j];
}
#end
#end

fn find(number: u32) -> Spot {
  let quads_a_row = (task.width + 3u) / 4u;
  let inside = number < task.rows * quads_a_row;
  var quad = select(0u, number, inside);
  var place: Place;
  if (quad >= quads_a_row) {
    let row = quad / quads_a_row;
    quad -= row * quads_a_row;
    place = place_of(row);
  }
  return Spot(place, 4u * quad, select(0u, min(task.width - 4u * quad, 4u), inside));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) index: u32) {
  thread = index;
  let across = ${"task.across" if "across" in numbers else "THREADS"};
  for (var j = 0u; j < QUADS; j++) {
    spots[j] = find((workgroup_number(id, grid) * QUADS + j) * across + (thread & (across - 1u)));
  }
  for (var j = 0u; j < QUADS; j++) {
    #for x in [x for x in present if not x.written]
    #if x.paired
    ${x.name}_held[j] = read_pairs_${x.name}(spots[j]);
    #else
    ${x.name}_held[j] = read_${x.name}(spots[j], 0u);
    #end
    #end
  }
  for (var j = 0u; j < QUADS; j++) {
    ${kernel.partition(".")[2]}(j);
  }
}
