// Draws a token, with a workgroup for each row.

#include "primitives/operands"
#include "primitives/reductions"
#include "kernels/sample"

const AHEAD = ${ahead}u;
// Columns between a thread's quads, where the workgroup reads a row together.
const SWEEP = 4u * THREADS;

var<private> place: Place;

// AHEAD quads of logits, `step` columns apart. -inf, NaN and what lies past the row's end are -HIGHEST, and only inf
// is HIGHEST.
fn fetch(first: u32, step: u32) -> array<vec4f, AHEAD> {
  var quads: array<vec4f, AHEAD>;
  for (var j = 0u; j < AHEAD; j++) {
    let column = first + j * step;
    let start = select(0u, column, column < task.width);
    let x = widen_${specs["logits"].dtype}(read_logits(Spot(place, start, min(task.width - start, 4u)), 0u));
    let absent = is_nan(x) | (column + COMPONENTS >= vec4u(task.width));
    let bits = select(bitcast<vec4u>(x), NEGATIVE_INFINITY_BITS, absent);
    quads[j] = bitcast<vec4f>(bits - vec4u((bits & vec4u(0x7fffffffu)) >= vec4u(bitcast<u32>(HIGHEST))));
  }
  return quads;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) index: u32) {
  let row = workgroup_number(id, grid);
  if (row >= task.workgroups) {
    return;
  }
  thread = index;
  place = place_of(row);
  let head = Spot(place, 0u, u32(thread == 0u));
  var token = find_peak();
  #if not greedy
  // No running sum exceeds a NaN, nor twice the total.
  let number = widen_float32(read_draws(head, 0u));
  var least = 0u;
  #if counts
  least = least_kept(least, true);
  #end
  #if weighs
  least = least_kept(least, false);
  #end
  let drawn = draw(least, select(number.x, 2.0, is_nan(number).x));
  token = select(token, drawn, abs(peak) < HIGHEST);
  #end
  write_tokens(head, low_bits(vec4u(token)));
}
