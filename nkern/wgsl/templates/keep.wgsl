// Stores each sequence's last `x` in its slot.

#include "primitives/sequences"

const THREADS = ${threads}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  let tokens = stretch_of(group);
  let column = 4u * (group % task.shares * THREADS + thread);
  if (tokens.first < tokens.stop && tokens.ends) {
    set_state(state_spot(tokens.slot, 0u, 0u, column), get_x(token_spot(0u, tokens.stop - 1u, 0u, column)));
  }
}
