// The entry point of a shader with a thread for each quad of each token. It calls `at_token(token, column)`.

#include "primitives/sequences"

const THREADS = ${threads}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let quad = workgroup_number(id, grid) * THREADS + thread;
  let quads_a_row = (task.width + 3u) / 4u;
  if (quad / quads_a_row < task.rows) {
    at_token(quad / quads_a_row, quad % quads_a_row * 4u);
  }
}
