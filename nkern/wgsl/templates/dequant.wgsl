// Writes out a quantised matrix's weights, a quad to a thread.

#include "primitives/weights"

const THREADS = ${threads}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  open_decoder(thread);
  let quad = workgroup_number(id, grid) * THREADS + thread;
  let quads_a_row = (task.k + 3u) / 4u;
  let n = quad / quads_a_row;
  let k = quad % quads_a_row * 4u;
  if (n < task.n) {
    let row = row_at(n);
    here = Spot(place_of(n), k, min(task.k - k, 4u));
    store_y(0u, decoded(row, columns_at(k), fetch(row, k))[0]);
  }
}
