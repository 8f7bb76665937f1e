// Mixes each token with the one before, a quad to a thread.
// Only the thread that has a sequence's first token reads its slot, so that thread can update it too.

#include "primitives/sequences"
#include "kernels/shift"

const THREADS = ${threads}u;
const MIXES = ${mixes}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let quad = workgroup_number(id, grid) * THREADS + thread;
  let quads_a_row = (task.width + 3u) / 4u;
  let token = quad / quads_a_row;
  let column = quad % quads_a_row * 4u;
  if (token >= task.rows) {
    return;
  }
  let mark = mark_of(token);
  let x = get_x(token_spot(0u, token, 0u, column));
  var mixes: array<vec4f, MIXES>;
  for (var g = 0u; g < MIXES; g++) {
    mixes[g] = get_mix(token_spot(g, token, 0u, column));
  }

  var previous: vec4f;
  let slot = mark.x - task.first_slot;
  if (mark.y == 0u) {
    previous = get_previous(token_spot(0u, token + task.lead - 1u, 0u, column));
  } else if (slot < task.slots) {
    let entry = state_spot(slot, 0u, 0u, column);
    previous = get_state(entry);
    #if specs["state"].written
    set_state(entry, get_x(token_spot(0u, token + mark.y - 1u, 0u, column)));
    #end
  } else {
    return;
  }

  for (var g = 0u; g < MIXES; g++) {
    set_y(token_spot(g, token, 0u, column), token_shift(x, previous, mixes[g]));
  }
}
