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
var<workgroup> queries: array<array<vec4f, LANES>, 4u * TURNS>;
var<workgroup> board: array<array<vec4f, LANES>, BLOCK>;
var<workgroup> block_scores: array<vec4f, BLOCK>;
var<workgroup> block_starts: array<vec2u, BLOCK>;

var<private> lane: u32;
var<private> stream: u32;
// Whether the key of this block that this thread looked up has a page.
var<private> is_paged: bool;
var<private> peak: vec4f;
var<private> mass: vec4f;
// By turn, and then by channel, for the four rows.
var<private> sums: array<mat4x4f, VALUE_TURNS>;

#for x in [specs["k"], specs["v"]]
fn own_quad_of_${x.name}(start: u32, turn: u32) -> vec4f {
  #if fills_turns
  return widen_${x.dtype}(read_${x.name}(Spot(Place(), 4u * (turn * LANES + lane), 4u), start));
  #else
  return quad_of_${x.name}(start, 4u * (turn * LANES + lane));
  #end
}
#end

fn put(parts: mat4x4f) {
  for (var i = 0u; i < 4u; i++) {
    board[i * STREAMS + stream][lane] = parts[i];
  }
  workgroupBarrier();
}

fn post(parts: mat4x4f) {
  workgroupBarrier();
  put(parts);
}

// Where a key starts in k and in v, and whether it has a page. One that has none is read from the first row.
fn look_up(sequence: Sequence, head: u32, first: u32, stop: u32) -> vec3u {
  let key = min(first + (stream * LANES + lane) % BLOCK, stop - 1u);
  return select(vec3u(), vec3u(start_in_k(sequence, head, key), start_in_v(sequence, head, key), 1u), has_page(sequence, key));
}

fn announce(found: vec3u) {
  if (stream * LANES < BLOCK) {
    block_starts[stream * LANES + lane] = found.xy;
  }
  is_paged = found.z != 0u;
}

// One thread for each key adds up its lanes, in an order that spreads them over the banks.
fn score_block(sequence: Sequence, head: u32, rows: vec4u, first: u32, stop: u32) {
  let own = stream * LANES + lane;
  if (own < BLOCK) {
    var total = vec4f();
    for (var other = 0u; other < LANES; other++) {
      total += board[own][other ^ lane];
    }
    let key = min(first + own, stop - 1u);
    total = select(vec4f(not_a_number()), total, is_paged);
    let partners = select(vec2u(), rows_seeing(sequence, key), first + own < stop);
    let found = masked(score(total), sequence, head, rows, vec4u(key));
    block_scores[own] = select(vec4f(HIDDEN), found, are_within(rows, partners));
  }
}

// A stream takes four keys of the block that starts at `first`. The next block's are looked up meanwhile.
fn add_block(sequence: Sequence, head: u32, rows: vec4u, first: u32, stop: u32) {
  var key_starts: vec4u;
  var value_starts: vec4u;
  for (var j = 0u; j < 4u; j++) {
    key_starts[j] = block_starts[stream + j * STREAMS].x;
    value_starts[j] = block_starts[stream + j * STREAMS].y;
  }
  let coming = look_up(sequence, head, first + BLOCK, stop);
  var dots = mat4x4f();
  for (var turn = 0u; turn < TURNS; turn++) {
    for (var j = 0u; j < 4u; j++) {
      let key = own_quad_of_k(key_starts[j], turn);
      for (var c = 0u; c < 4u; c++) {
        dots[j] = fma(queries[4u * turn + c][lane], vec4f(key[c]), dots[j]);
      }
    }
  }
  put(dots);
  score_block(sequence, head, rows, first, stop);
  announce(coming);
  workgroupBarrier();

  var scores: mat4x4f;
  let before = peak;
  for (var j = 0u; j < 4u; j++) {
    scores[j] = block_scores[j * STREAMS + stream];
    peak = max(peak, scores[j]);
  }
  rescale(weight(before, peak));
  for (var j = 0u; j < 4u; j++) {
    let weights = weight(scores[j], peak);
    mass += weights;
    for (var turn = 0u; turn < VALUE_TURNS; turn++) {
      let value = own_quad_of_v(value_starts[j], turn);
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

// Of the row that this stream stores.
fn sum_of_streams() -> vec4f {
  var total = vec4f();
  for (var other = 0u; other < STREAMS; other++) {
    total += board[stream % 4u * STREAMS + other][lane];
  }
  return total;
}

// Each of the first four streams stores one row.
fn join_streams(number: u32, head: u32, top: u32, count: u32, split: u32) {
  post(mat4x4f(peak, peak, peak, peak));
  var greatest = peak;
  for (var other = 0u; other < STREAMS; other++) {
    greatest = max(greatest, board[other][0]);
  }
  rescale(weight(peak, greatest));
  let stores = stream < min(count - top, 4u);
  post(transpose(mat4x4f(select(vec4f(), greatest, stream == 0u), mass, vec4f(), vec4f())));
  if (stores && lane == 0u) {
    write_partials(partial_at(number, head, top + stream, split, 0u), narrow_float32(sum_of_streams()));
  }
  for (var turn = 0u; turn < VALUE_TURNS; turn++) {
    post(transpose(sums[turn]));
    if (stores) {
      let at = partial_at(number, head, top + stream, split, 4u + 4u * (turn * LANES + lane));
      write_partials(at, narrow_float32(sum_of_streams()));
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
  let stop = min(start + keys.z, keys.y);
  let found = look_up(sequence, head, start, stop);
  if (stream < TURNS) {
    var block: mat4x4f;
    for (var i = 0u; i < 4u; i++) {
      block[i] = quad_of_q(start_in_q(sequence, head, rows[i]), 4u * thread);
    }
    for (var c = 0u; c < 4u; c++) {
      queries[4u * stream + c][lane] = transpose(block)[c];
    }
  }
  announce(found);
  workgroupBarrier();
  peak = vec4f(LEAST);
  for (var first = start; first < stop; first += BLOCK) {
    add_block(sequence, head, rows, first, stop);
  }
  join_streams(number, head, top, count, split);
}
