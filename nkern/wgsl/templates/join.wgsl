// Combines the splits' shares of one pass, a workgroup for each row. The result replaces the first share.

#include "primitives/task"
#include "primitives/maths"
#include "primitives/reductions"

@group(0) @binding(1) var<storage, read_write> totals: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) index: u32) {
  let row = workgroup_number(id, grid);
  if (row >= task.workgroups) {
    return;
  }
  thread = index;
  let first = (task.first_row + row) * task.all_splits * SHARE_QUADS;
  let reduction = u32(totals[first + 1u].x);
  var peak = -HIGHEST;
  for (var split_index = thread; split_index < task.all_splits; split_index += THREADS) {
    peak = max(peak, totals[first + split_index * SHARE_QUADS].x);
  }
  peak = group_reduce(vec4f(peak), 1u, true).x;
  var total = vec4f();
  for (var split_index = thread; split_index < task.all_splits; split_index += THREADS) {
    let share = totals[first + split_index * SHARE_QUADS];
    total += select(share, below_peak(share, peak), reduction == MASS);
  }
  total = group_reduce(total, 4u, false);
  total.x = select(peak, total.x, reduction == SUM);
  storageBarrier();
  if (thread == 0u) {
    totals[first] = total;
  }
}
