// A matmul of a few rows, whose time is that of reading the weight once.
// A group of REDUCE_WIDTH threads walks along K through COLUMNS of the weight's rows, and then adds up what they found.

#include "primitives/matmul"

const THREADS = ${threads}u;
const REDUCE_WIDTH = ${reduce_width}u;
const COLUMNS = ${columns}u;
const HEIGHT = ${height}u;
const WIDTH = THREADS / REDUCE_WIDTH * COLUMNS;
// A group's quads of `y`, those that are added up at once, and the threads that add up each.
const SUMS = ${height * columns // 4}u;
const PARTS = ${parts}u;
const ADDERS = ${adders}u;

var<private> rows: array<Row, COLUMNS>;
var<private> coming: array<Stored, COLUMNS>;
var<private> sums: array<vec4f, SUMS>;
var<private> total: vec4f;
var<workgroup> board: array<vec4f, THREADS * PARTS>;

fn fetch_rows(share: Share, k: u32) {
  if (k < share.stop) {
    for (var j = 0u; j < COLUMNS; j++) {
      coming[j] = fetch(rows[j], k);
    }
  }
}

fn add_terms(share: Share, n: u32, rank: u32) {
  var starts: array<u32, HEIGHT>;
  for (var i = 0u; i < HEIGHT; i++) {
    starts[i] = start_of_x(min(share.m + i, task.m - 1u), task.m);
  }
  for (var j = 0u; j < COLUMNS; j++) {
    rows[j] = row_at(min(n + j, task.n - 1u));
  }
  // Left to itself, a compiler saves registers by waiting for one load at a time. So they start a turn ahead.
  #if ahead
  fetch_rows(share, share.first + rank * VEC);
  #end
  for (var k = share.first + rank * VEC; k < share.stop; k += REDUCE_WIDTH * VEC) {
    #if ahead
    let stored = coming;
    fetch_rows(share, k + REDUCE_WIDTH * VEC);
    #else
    fetch_rows(share, k);
    let stored = coming;
    #end
    let columns = columns_at(k);
    var x: array<Vec, HEIGHT>;
    for (var i = 0u; i < HEIGHT; i++) {
      x[i] = trimmed(k, vec_of_x(starts[i], k, task.k));
    }
    for (var j = 0u; j < COLUMNS; j++) {
      #if height == 1 and not ragged
      sums[j / 4u][j % 4u] += weighted(rows[j], columns, stored[j], x[0]);
      #else
      let weights = trimmed(k, decoded(rows[j], columns, stored[j]));
      for (var i = 0u; i < HEIGHT; i++) {
        sums[j / 4u * HEIGHT + i][j % 4u] += dot_vecs(weights, x[i]);
      }
      #end
    }
  }
}

// The board's sums, for the group's threads whose ranks are the numbers of this turn's quads.
fn add_up(group: u32, rank: u32, turn: u32) {
  workgroupBarrier();
  if (rank < PARTS * ADDERS) {
    let first = rank / ADDERS * THREADS + group * REDUCE_WIDTH + rank % ADDERS;
    var share = board[first];
    for (var i = 1u; i < ${reduce_width // adders}u; i++) {
      share += board[first + i * ADDERS];
    }
    board[first] = share;
  }
  workgroupBarrier();
  if (rank / PARTS == turn) {
    let first = rank % PARTS * THREADS + group * REDUCE_WIDTH;
    total = board[first];
    for (var i = 1u; i < ADDERS; i++) {
      total += board[first + i];
    }
  }
}

// Only a vector of one quad can be ragged.
fn trimmed(k: u32, vec: Vec) -> Vec {
  return ${"Vec(within(k, vec[0]))" if ragged else "vec"};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let workgroup = workgroup_number(id, grid);
  if (workgroup >= task.workgroups) {
    return;
  }
  open_decoder(thread);
  let share = share_of(workgroup);
  // With one group, the remainder shows a compiler that all threads have the same rows, which then take no registers.
  let group = thread / REDUCE_WIDTH % (THREADS / REDUCE_WIDTH);
  let rank = thread % REDUCE_WIDTH;
  let n = share.n + group * COLUMNS;
  add_terms(share, n, rank);
  for (var turn = 0u; turn < ${height * columns // 4 // parts}u; turn++) {
    if (turn > 0u) {
      workgroupBarrier();
    }
    for (var part = 0u; part < PARTS; part++) {
      board[part * THREADS + thread] = sums[turn * PARTS + part];
    }
    add_up(group, rank, turn);
  }
  if (rank < SUMS) {
    emit(share.m + rank % HEIGHT, n + rank / HEIGHT * 4u, total);
  }
}
