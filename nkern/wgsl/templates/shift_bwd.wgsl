// The gradients of a token shift, a quad to a thread.
// A thread finishes the gradient of the token before its own, and a sequence's first that of its last.

#include "primitives/sequences"
#include "kernels/shift"

const THREADS = ${threads}u;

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
  let own = token_spot(0u, token, 0u, column);
  let other = token_spot(0u, token + mark.y - 1u, 0u, column);
  let entry = state_spot(mark.x, 0u, 0u, column);
  var previous = get_x(other);
  if (mark.y > 0u) {
    previous = get_state(entry);
  }
  let found = token_shift_bwd(get_grad(own), get_x(own), previous, get_mix(own));
  var later = found[1];
  if (mark.y > 0u) {
    later = get_d_state(entry);
    set_d_state(entry, found[1]);
  }
  set_d_x(other, token_shift_bwd(get_grad(other), vec4f(), vec4f(), get_mix(other))[0] + later);
  set_d_mix(own, found[2]);
}
