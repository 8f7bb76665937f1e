// Reductions over a team: LANES threads in a row of the workgroup. The order is fixed, and so are the result's bits.

const THREADS = ${threads}u;
const LANES = ${lanes}u;

var<private> thread: u32;
var<workgroup> board: array<vec4f, THREADS>;

// One segment's share of one round of one row, which is ROUND_BYTES long.
const SHARE_QUADS = 2u;

fn combined(a: vec4f, b: vec4f, greatest: bool) -> vec4f {
  return select(a + b, max(a, b), greatest);
}

// Every thread of the workgroup must come here. Each gets its team's result.
fn team_reduce(own: vec4f, greatest: bool) -> vec4f {
  var total = own;
  #if lanes > 1
  let lane = thread % LANES;
  board[thread] = own;
  workgroupBarrier();
  // Eight to one at each level: barriers cost more than loads.
  #for left in [lanes // 8**level for level in (1, 2) if lanes > 8**level]
  if (lane < ${left}u) {
    for (var i = 1u; i < 8u; i++) {
      total = combined(total, board[thread + i * ${left}u], greatest);
    }
    board[thread] = total;
  }
  workgroupBarrier();
  #end
  total = board[thread - lane];
  for (var i = 1u; i < ${lanes // 64 if lanes > 64 else lanes // 8 if lanes > 8 else lanes}u; i++) {
    total = combined(total, board[thread - lane + i], greatest);
  }
  workgroupBarrier();
  #end
  return total;
}
