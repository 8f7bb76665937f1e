// `delta = sum(grad * y) - grad_lse` for attention's gradients, and a copy of the lse beside it,
// with a thread for each head of each query.

#include "primitives/attention/batch"

const THREADS = ${threads}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let index = workgroup_number(id, grid) * THREADS + thread;
  if (index >= task.rows) {
    return;
  }
  let head = index % task.kv_heads;
  let row = index / task.kv_heads % (task.queries * task.group);
  let sequence = sequence_at(index / task.kv_heads / (task.queries * task.group));
  var products = vec4f();
  for (var column = 0u; column != ${32 * value_turns}u; column += 4u) {
    products += quad_of_grad(start_in_grad(sequence, head, row), column) * quad_of_y(start_in_y(sequence, head, row), column);
  }
  var delta = vec4f(products.x + products.y + products.z + products.w);
  #if specs["grad_lse"].dtype
  delta -= numbers_of_grad_lse(sequence, head, vec4u(row), 0u);
  #end
  set_kept_lse(sequence, head, row, 0u, numbers_of_lse(sequence, head, vec4u(row), 0u));
  set_delta(sequence, head, row, 0u, delta);
}
