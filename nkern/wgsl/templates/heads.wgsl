// The time mixes of RWKV-5, 6 and 7. A workgroup takes one head through a sequence, with the state in registers.
// A thread has a quad of values (its rank) for ROWS of the keys (its band), so neighbours read neighbouring memory.
// Tokens come BANDS at a time: each band loads one into workgroup memory, and later stores that token's result.
// A backward pass scans the state again here, and backwards its gradient. Those leave checkpoints: the state as it
// enters a chunk, from either end.

#include "primitives/sequences"
#include "primitives/stacks"
#include "kernels/time_mix"

const VALUE_THREADS = ${value_threads}u;
const BANDS = ${bands}u;
const THREADS = ${value_threads * bands}u;
const QUADS = ${value_threads // bands}u;
const ROWS = ${4 * value_threads // bands}u;

var<private> rank: u32;
var<private> band: u32;
var<private> state: array<vec4f, ROWS>;

#for name in staged
var<private> next_${name}: vec4f;
var<workgroup> ${name}_tokens: array<vec4f, THREADS>;

// Of token `t`, the numbers for this thread's rows from 4q.
fn rows_of_${name}(t: u32, q: u32) -> vec4f {
  return ${name}_tokens[t * VALUE_THREADS + band * QUADS + q];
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
  #for name in staged
  next_${name} = input_${name}(token, head, 4u * rank);
  #end
}

// If there is a `y`, the last token's barrier came after every read of what this replaces.
fn share_fetched() {
  #if "y" not in specs
  workgroupBarrier();
  #end
  next_log_decay = decay_of(next_log_decay);
  #for name in staged
  ${name}_tokens[band * VALUE_THREADS + rank] = next_${name};
  #end
  workgroupBarrier();
}

#for name in ("state", "checkpoints")
fn keep_${name}(entry: u32, head: u32) {
  for (var i = 0u; i < ROWS; i++) {
    if (has_row(i)) {
      set_${name}(state_spot(entry, head, band * ROWS + i, 4u * rank), state[i]);
    }
  }
}
#end

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  let whole = stretch_of(group);
  let tokens = next_part(whole);
  if (tokens.first >= tokens.stop) {
    return;
  }
  let head = group % task.shares;
  rank = thread % VALUE_THREADS;
  band = thread / VALUE_THREADS;
  let turns = (tokens.stop - tokens.first + BANDS - 1u) / BANDS;
  var first = tokens.first${" + (turns - 1u) * BANDS" if backwards else ""};
  fetch(min(first + band, tokens.stop - 1u), head);
  for (var i = 0u; i < ROWS; i++) {
    state[i] = get_state(state_spot(tokens.slot, head, select(0u, band * ROWS + i, has_row(i)), 4u * rank));
  }

  for (var turn = 0u; turn != turns; turn++) {
    share_fetched();
    let following = first ${"-" if backwards else "+"} BANDS;
    if (turn + 1u < turns && following + band < tokens.stop) {
      fetch(following + band, head);
    }
    #if "checkpoints" in specs
    let done = first - whole.first;
    if (turn == 0u || (done${" + BANDS" if backwards else ""}) % CHECKPOINT == 0u) {
      keep_checkpoints(first_chunk(task.first_sequence + group / task.shares, whole.first) + done / CHECKPOINT, head);
    }
    #end
    let count = min(tokens.stop - first, BANDS);
    var own_y = vec4f();
    var own_z = vec4f();
    for (var step = 0u; step < count; step++) {
      let t = ${"count - 1u - step" if backwards else "step"};
      let board = ${kernel}(t);
      if (t == band) {
        #if "y" in specs
        own_y = sum_of_bands(board);
        #end
        own_z = z;
      }
    }
    #for name in [name for name in ("y", "z") if name in specs]
    if (band < count) {
      set_${name}(token_spot(0u, first + band, head, 4u * rank), own_${name});
    }
    #end
    first = following;
  }
  keep_state(tokens.slot, head);
}
