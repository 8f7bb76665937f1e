// Reductions over a team: LANES of the workgroup's threads. The order is fixed, and so are the result's bits.

const THREADS = ${threads}u;
const LANES = ${lanes}u;

// Counted team by team, which need not be the workgroup's own order.
var<private> thread: u32;

// One segment's share of one round of one row, which is ROUND_BYTES long.
const SHARE_QUADS = 2u;

// A plane for each of four kinds of term. The padding puts the planes in different banks.
const PLANE = THREADS + 8u;
const RUNS = ${min(max(lanes // 8, 1), 8)}u;
const RUN = ${lanes // min(max(lanes // 8, 1), 8)}u;
var<workgroup> planes: array<f32, 4u * PLANE>;
var<workgroup> subtotals: array<f32, 4u * THREADS / RUN>;

fn joined(a: f32, b: f32, greatest: bool) -> f32 {
  return select(a + b, max(a, b), greatest);
}

// Every thread of the workgroup must come here. Each gets its team's result in the first `kinds` components, which is a
// constant. Each barrier keeps the other's array safe for reuse.
fn team_reduce(own: vec4f, kinds: u32, greatest: bool) -> vec4f {
  var total = own;
  #if lanes > 1
  let lane = thread % LANES;
  let first = thread / LANES * 4u * RUNS;
  for (var kind = 0u; kind < 4u; kind++) {
    if (kind < kinds) {
      planes[kind * PLANE + thread] = own[kind];
    }
  }
  workgroupBarrier();
  #for skipped in range(0, 4, lanes)
  if (lane + ${skipped}u < kinds * RUNS) {
    let job = lane + ${skipped}u;
    let start = job / RUNS * PLANE + thread - lane + job % RUNS;
    var subtotal = planes[start];
    for (var i = 1u; i < RUN; i++) {
      subtotal = joined(subtotal, planes[start + i * RUNS], greatest);
    }
    subtotals[first + job] = subtotal;
  }
  #end
  workgroupBarrier();
  for (var kind = 0u; kind < 4u; kind++) {
    if (kind < kinds) {
      total[kind] = subtotals[first + kind * RUNS];
      for (var i = 1u; i < RUNS; i++) {
        total[kind] = joined(total[kind], subtotals[first + kind * RUNS + i], greatest);
      }
    }
  }
  #end
  return total;
}
