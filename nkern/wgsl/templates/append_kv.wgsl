// Writes new tokens to their pages, with a thread for each quad of each head. A second dispatch then counts them.

#include "primitives/attention/batch"

const THREADS = ${threads}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_number(id, grid) * THREADS + thread;
  if (index >= task.rows) {
    return;
  }
  #if specs["lengths"].written
  let sequence = sequence_at(index);
  if (!sequence.is_bad) {
    write_lengths(Spot(Place(vec4u(sequence.slot, sequence.slot, 0u, 0u)), 0u, 1u), low_bits(vec4u(sequence.keys + sequence.queries)));
  }
  #else
  let column = 4u * (index % task.quads);
  let head = index / task.quads % task.kv_heads;
  let token = index / task.quads / task.kv_heads;
  #if specs["sequences"].dtype
  let found = sequence_holding(token, 1u, 1u, 0u);
  #else
  let found = token / task.queries * vec2u(1u, task.queries);
  #end
  let sequence = sequence_at(found.x);
  let row = token - found.y;
  let key = sequence.keys + row;
  if (!sequence.is_bad && key < task.columns * task.page_size && has_page(sequence, key)) {
    set_k(sequence, head, key, column, quad_of_new_k(start_in_new_k(sequence, head, row), column));
    set_v(sequence, head, key, column, quad_of_new_v(start_in_new_v(sequence, head, row), column));
  }
  #end
}
