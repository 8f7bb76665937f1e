// The time mixes of RWKV-5, 6 and 7. A workgroup takes one head through a sequence, with the state in registers.
// A thread has a quad of values (its rank) for ROWS of the keys (its band), so neighbours read neighbouring memory.
// Tokens come BANDS at a time: each band loads one into workgroup memory, and later stores that token's result.

#include "primitives/sequences"
#include "kernels/time_mix"

const VALUE_THREADS = ${value_threads}u;
const BANDS = ${bands}u;
const THREADS = ${value_threads * bands}u;
const QUADS = ${value_threads // bands}u;
const ROWS = ${4 * value_threads // bands}u;

var<private> rank: u32;
var<private> band: u32;
var<private> state: array<vec4f, ROWS>;

#for x in [x for x in present if not x.written and x.name != "table"]
var<private> next_${x.name}: vec4f;
var<workgroup> ${x.name}_tokens: array<vec4f, THREADS>;

// Of token `t`, the numbers for this thread's rows from 4q.
fn rows_of_${x.name}(t: u32, q: u32) -> vec4f {
  return ${x.name}_tokens[t * VALUE_THREADS + band * QUADS + q];
}
#end

// Two, used in turn, so that one barrier a sum is enough.
var<workgroup> boards: array<vec4f, 2u * THREADS>;

fn has_row(i: u32) -> bool {
  return ${"band * ROWS + i < task.width" if padded else "true"};
}

fn post(board: u32, part: vec4f) {
  boards[board * THREADS + band * VALUE_THREADS + rank] = part;
  workgroupBarrier();
}

fn sum_of_bands(board: u32) -> vec4f {
  var total = boards[board * THREADS + rank];
  for (var other = 1u; other < BANDS; other++) {
    total += boards[board * THREADS + other * VALUE_THREADS + rank];
  }
  return total;
}

fn fetch(token: u32, head: u32) {
  let at = token_spot(0u, token, head, 4u * rank);
  #for x in [x for x in present if not x.written and x.name != "table"]
  next_${x.name} = get_${x.name}(at);
  #end
}

// The last token's barrier came after every read of what this replaces.
fn share_fetched() {
  next_log_decay = unless_nan(next_log_decay, expm1(next_log_decay));
  #for x in [x for x in present if not x.written and x.name != "table"]
  ${x.name}_tokens[band * VALUE_THREADS + rank] = next_${x.name};
  #end
  workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  let tokens = next_part(stretch_of(group));
  if (tokens.first >= tokens.stop) {
    return;
  }
  let head = group % task.shares;
  rank = thread % VALUE_THREADS;
  band = thread / VALUE_THREADS;
  fetch(min(tokens.first + band, tokens.stop - 1u), head);
  for (var i = 0u; i < ROWS; i++) {
    state[i] = get_state(state_spot(tokens.slot, head, select(0u, band * ROWS + i, has_row(i)), 4u * rank));
  }

  for (var first = tokens.first; first < tokens.stop; first += BANDS) {
    share_fetched();
    if (first + BANDS + band < tokens.stop) {
      fetch(first + BANDS + band, head);
    }
    let count = min(tokens.stop - first, BANDS);
    var y = vec4f();
    for (var t = 0u; t < count; t++) {
      let board = time_mix_v${version}(t);
      if (t == band) {
        y = sum_of_bands(board);
      }
    }
    if (band < count) {
      set_y(token_spot(0u, first + band, head, 4u * rank), y);
    }
  }

  for (var i = 0u; i < ROWS; i++) {
    if (has_row(i)) {
      set_state(state_spot(tokens.slot, head, band * ROWS + i, 4u * rank), state[i]);
    }
  }
}
