// A product of a few rows, whose time is that of reading the weight once.
// A team of LANES threads walks along K through COLUMNS of the weight's rows, and then adds up what its lanes found.

#include "primitives/product"

const THREADS = ${threads}u;
const LANES = ${lanes}u;
const COLUMNS = ${columns}u;
const HEIGHT = ${height}u;
const WIDTH = THREADS / LANES * COLUMNS;
// A team's quads of `y`, and the lanes that add up each.
const PARTS = ${parts}u;
const ADDERS = ${adders}u;

var<private> sums: array<vec4f, PARTS>;
var<workgroup> board: array<vec4f, THREADS * PARTS>;

fn add_terms(share: Share, n: u32, lane: u32) {
  var starts: array<u32, HEIGHT>;
  for (var i = 0u; i < HEIGHT; i++) {
    starts[i] = start_of_x(min(share.m + i, task.m - 1u), task.m);
  }
  var rows: array<Row, COLUMNS>;
  for (var j = 0u; j < COLUMNS; j++) {
    rows[j] = row_at(min(n + j, task.n - 1u));
  }
  for (var k = share.first + lane * RUN; k < share.stop; k += LANES * RUN) {
    var stored: array<Stored, COLUMNS>;
    for (var j = 0u; j < COLUMNS; j++) {
      stored[j] = fetch(rows[j], k);
    }
    let columns = columns_at(k);
    var x: array<Run, HEIGHT>;
    for (var i = 0u; i < HEIGHT; i++) {
      x[i] = trimmed(k, run_of_x(starts[i], k, task.k));
    }
    for (var j = 0u; j < COLUMNS; j++) {
      #if height == 1 and not ragged
      sums[j / 4u][j % 4u] += weighted(rows[j], columns, stored[j], x[0]);
      #else
      let weights = trimmed(k, decoded(rows[j], columns, stored[j]));
      for (var i = 0u; i < HEIGHT; i++) {
        sums[j / 4u * HEIGHT + i][j % 4u] += dot_runs(weights, x[i]);
      }
      #end
    }
  }
}

// Only a run of one quad can be ragged.
fn trimmed(k: u32, run: Run) -> Run {
  return ${"Run(within(k, run[0]))" if ragged else "run"};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  if (group >= task.workgroups) {
    return;
  }
  open_decoder(thread);
  let share = share_of(group);
  let team = thread / LANES;
  let lane = thread % LANES;
  let n = share.n + team * COLUMNS;
  add_terms(share, n, lane);

  for (var part = 0u; part < PARTS; part++) {
    board[part * THREADS + thread] = sums[part];
  }
  workgroupBarrier();
  if (lane < PARTS * ADDERS) {
    let first = lane / ADDERS * THREADS + team * LANES + lane % ADDERS;
    var total = board[first];
    for (var i = 1u; i < ${lanes // adders}u; i++) {
      total += board[first + i * ADDERS];
    }
    board[first] = total;
  }
  workgroupBarrier();
  if (lane < PARTS) {
    let first = lane * THREADS + team * LANES;
    var total = board[first];
    for (var i = 1u; i < ADDERS; i++) {
      total += board[first + i];
    }
    emit(share.m + lane % HEIGHT, n + lane / HEIGHT * 4u, total);
  }
}
