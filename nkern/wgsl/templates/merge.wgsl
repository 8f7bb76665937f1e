// Joins the splits of decoding, in a fixed order. A workgroup has one row, and each of its BANDS every so many splits.

#include "primitives/attention/batch"
#include "primitives/attention/band"
#include "primitives/attention/splits"
#include "kernels/attention"

const LANES = ${8 * value_turns}u;
const BANDS = ${32 // value_turns}u;

// A peak, a mass and a quad of sums.
alias Part = mat3x4f;

var<workgroup> board: array<vec4f, 3u * LANES * BANDS>;

fn joined(a: Part, b: Part) -> Part {
  let peak = max(a[0], b[0]);
  let shares = array(weight(a[0], peak), weight(b[0], peak));
  return Part(peak, shares[0] * a[1] + shares[1] * b[1], shares[0] * a[2] + shares[1] * b[2]);
}

@compute @workgroup_size(LANES * BANDS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  let row = group % task.few_rows;
  let head = group / task.few_rows % task.kv_heads;
  let number = min(group / task.few_rows / task.kv_heads, task.count - 1u);
  let sequence = sequence_at(number);
  let count = sequence.queries * task.group;
  if (group >= task.workgroups || row >= count || count > task.few_rows) {
    return;
  }
  let keys = splits_of(sequence);
  let used = (keys.y - keys.x + keys.z - 1u) / keys.z;
  var total = Part(vec4f(LEAST), vec4f(), vec4f());
  for (var split = thread / LANES; split < used; split += BANDS) {
    let statistics = widen_float32(read_partials(partial_at(number, head, row, split, 0u), 0u));
    let sums = widen_float32(read_partials(partial_at(number, head, row, split, 4u + 4u * (thread % LANES)), 0u));
    total = joined(total, Part(statistics.xxxx, statistics.yyyy, sums));
  }
  for (var i = 0u; i < 3u; i++) {
    board[3u * thread + i] = total[i];
  }
  workgroupBarrier();
  if (thread < LANES) {
    for (var band = 1u; band < min(used, BANDS); band++) {
      let at = 3u * (band * LANES + thread);
      total = joined(total, Part(board[at], board[at + 1u], board[at + 2u]));
    }
    set_y(sequence, head, row, 4u * thread, select(total[2] * share_of(total[1]), vec4f(not_a_number()), sequence.is_bad));
    #if specs["lse"].dtype
    set_lse(sequence, head, row, 4u * thread, log_sum_exp(total[0].x, total[1].x));
    #end
  }
}
