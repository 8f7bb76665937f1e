// Operands that lie along sequences. Only a box of them is bound: `task.rows` tokens and `task.slots` slots, from
// `task.first_row` and `task.first_slot`. Tokens and slots are counted from the box's corner.

#include "primitives/operands"

// A quad of an input or of `y`.
fn token_spot(mix: u32, token: u32, head: u32, column: u32) -> Spot {
  let row = mix * task.rows + token;
  return spot_in(vec4u(row * task.heads + head, row, mix, 0u), column);
}

fn state_spot(slot: u32, head: u32, key: u32, column: u32) -> Spot {
  let matrix = slot * task.heads + head;
  return spot_in(vec4u(matrix * task.keys + key, matrix, slot, 0u), column);
}

fn spot_in(row: vec4u, column: u32) -> Spot {
  let inside = column < task.width;
  return Spot(Place(row), select(0u, column, inside), select(0u, min(task.width - column, 4u), inside));
}

#for x in present
fn get_${x.name}(at: Spot) -> vec4f {
  return widen_${x.dtype}(read_${x.name}(at, 0u));
}

fn set_${x.name}(at: Spot, v: vec4f) {
  write_${x.name}(at, narrow_${x.dtype}(v));
}
#end

#if "table" in specs and specs["table"].dtype
@group(0) @binding(${present.index(specs["table"]) + 1}) var<uniform> table: array<vec4u, ${specs["table"].vec}>;
#end

// The tokens of a sequence that are in the box. There are none if its slot is not.
struct Stretch {
  first: u32,
  stop: u32,
  slot: u32,
  ends: bool,
}

// Each sequence has `task.shares` workgroups.
fn stretch_of(group: u32) -> Stretch {
  let number = min(group, task.workgroups - 1u) / task.shares;
  #if "table" in specs and specs["table"].dtype
  let entry = table[number].xyz;
  #else
  let entry = vec3u((task.first_sequence + number) * task.length, task.length, task.first_sequence + number);
  #end
  let slot = entry.z - task.first_slot;
  let first = max(entry.x, task.first_row) - task.first_row;
  let stop = max(entry.x + entry.y, task.first_row) - task.first_row;
  let bound = slot < task.slots && group < task.workgroups;
  return Stretch(first, select(0u, min(stop, task.rows), bound), slot, stop <= task.rows);
}

// A long one takes several dispatches.
fn next_part(whole: Stretch) -> Stretch {
  let first = whole.first + task.done;
  return Stretch(first, min(whole.stop, first + task.most_tokens), whole.slot, false);
}

// The slot and the length of the sequence that starts at `token`. The length is 0 if none does.
fn mark_of(token: u32) -> vec2u {
  #if "marks" in specs and specs["marks"].dtype
  let at = task.marks.start + 2u * token;
  return vec2u(marks_memory[at], marks_memory[at + 1u]);
  #else
  let row = task.first_row + token;
  return vec2u(row / task.length, select(0u, task.length, row % task.length == 0u));
  #end
}
