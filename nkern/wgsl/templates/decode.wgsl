// Attention for sequences of a few rows. A workgroup has a quad of rows, which share each key that it reads, and one
// split of the keys. Each of its STREAMS keeps an online softmax of its own, with LANES threads along the channels.

#include "primitives/attention/batch"
#include "primitives/attention/band"
#include "primitives/attention/mask"
#include "primitives/attention/splits"
#include "kernels/attention"

const THREADS = 128u;
const LANES = 8u;
const STREAMS = 16u;
const TURNS = ${turns}u;
const VALUE_TURNS = ${value_turns}u;

// By channel, for the four rows.
var<workgroup> queries: array<vec4f, 32u * TURNS>;
var<workgroup> board: array<vec4f, 4u * THREADS>;

var<private> lane: u32;
var<private> stream: u32;
var<private> peak: vec4f;
var<private> mass: vec4f;
// By turn, and then by channel, for the four rows.
var<private> sums: array<mat4x4f, VALUE_TURNS>;

fn post(parts: mat4x4f) {
  workgroupBarrier();
  for (var i = 0u; i < 4u; i++) {
    board[i * THREADS + stream * LANES + lane] = parts[i];
  }
  workgroupBarrier();
}

// A stream takes four keys of the block that starts at `first`.
fn add_block(sequence: Sequence, head: u32, rows: vec4u, first: u32, stop: u32) {
  let keys = first + stream + STREAMS * COMPONENTS;
  var key_starts: vec4u;
  var value_starts: vec4u;
  for (var j = 0u; j < 4u; j++) {
    key_starts[j] = start_in_k(sequence, head, min(keys[j], stop - 1u));
    value_starts[j] = start_in_v(sequence, head, min(keys[j], stop - 1u));
  }
  var dots = mat4x4f();
  for (var turn = 0u; turn < TURNS; turn++) {
    let at = 32u * turn + lane;
    let query = mat4x4f(queries[at], queries[at + LANES], queries[at + 2u * LANES], queries[at + 3u * LANES]);
    for (var j = 0u; j < 4u; j++) {
      dots[j] += query * quad_of_k(key_starts[j], 4u * (turn * LANES + lane));
    }
  }
  post(dots);

  var scores: mat4x4f;
  let before = peak;
  for (var j = 0u; j < 4u; j++) {
    var total = board[j * THREADS + stream * LANES];
    for (var other = 1u; other < LANES; other++) {
      total += board[j * THREADS + stream * LANES + other];
    }
    let partners = select(vec2u(), rows_seeing(sequence, keys[j]), keys[j] < stop);
    let found = masked(score(total), sequence, head, rows, vec4u(min(keys[j], stop - 1u)));
    scores[j] = select(vec4f(HIDDEN), found, are_within(rows, partners));
    peak = max(peak, scores[j]);
  }
  rescale(weight(before, peak));
  for (var j = 0u; j < 4u; j++) {
    let weights = weight(scores[j], peak);
    mass += weights;
    for (var turn = 0u; turn < VALUE_TURNS; turn++) {
      let value = quad_of_v(value_starts[j], 4u * (turn * LANES + lane));
      for (var c = 0u; c < 4u; c++) {
        sums[turn][c] = fma(weights, vec4f(value[c]), sums[turn][c]);
      }
    }
  }
}

fn rescale(factor: vec4f) {
  mass *= factor;
  for (var turn = 0u; turn < VALUE_TURNS; turn++) {
    for (var c = 0u; c < 4u; c++) {
      sums[turn][c] *= factor;
    }
  }
}

fn sum_of_streams(i: u32) -> vec4f {
  var total = board[i * THREADS + lane];
  for (var other = 1u; other < STREAMS; other++) {
    total += board[i * THREADS + other * LANES + lane];
  }
  return total;
}

// Each of the first four streams stores one row.
fn join_streams(number: u32, head: u32, top: u32, count: u32, split: u32) {
  post(mat4x4f(peak, peak, peak, peak));
  var greatest = peak;
  for (var other = 0u; other < STREAMS; other++) {
    greatest = max(greatest, board[other * LANES]);
  }
  rescale(weight(peak, greatest));
  let stores = stream < min(count - top, 4u);
  post(mat4x4f(mass, mass, mass, mass));
  if (stores && lane == 0u) {
    let statistics = vec4f(greatest[stream], sum_of_streams(0u)[stream], 0.0, 0.0);
    write_partials(partial_at(number, head, top + stream, split, 0u), narrow_float32(statistics));
  }
  for (var turn = 0u; turn < VALUE_TURNS; turn++) {
    post(transpose(sums[turn]));
    if (stores) {
      let at = partial_at(number, head, top + stream, split, 4u + 4u * (turn * LANES + lane));
      write_partials(at, narrow_float32(sum_of_streams(stream)));
    }
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  if (workgroup_number(id, grid) >= task.workgroups) {
    return;
  }
  // Workgroups that read the same pages are neighbours, and meet in the cache.
  let group = task.first_group + workgroup_number(id, grid);
  let top = group % task.tiles * 4u;
  let head = group / task.tiles % task.kv_heads;
  let split = group / task.tiles / task.kv_heads % task.splits;
  let number = group / task.tiles / task.kv_heads / task.splits;
  let sequence = sequence_at(number);
  let count = sequence.queries * task.group;
  let keys = splits_of(sequence);
  let start = keys.x + split * keys.z;
  if (top >= count || count > task.few_rows || start >= keys.y) {
    return;
  }
  lane = thread % LANES;
  stream = thread / LANES % STREAMS;
  let rows = min(top + COMPONENTS, vec4u(count - 1u));
  if (stream < TURNS) {
    var block: mat4x4f;
    for (var i = 0u; i < 4u; i++) {
      block[i] = quad_of_q(start_in_q(sequence, head, rows[i]), 4u * thread);
    }
    for (var c = 0u; c < 4u; c++) {
      queries[32u * stream + c * LANES + lane] = transpose(block)[c];
    }
  }
  workgroupBarrier();
  peak = vec4f(LEAST);
  let stop = min(start + keys.z, keys.y);
  for (var first = start; first < stop; first += BLOCK) {
    add_block(sequence, head, rows, first, stop);
  }
  join_streams(number, head, top, count, split);
}
