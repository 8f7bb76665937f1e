// Which sequence a workgroup has, and where its rows lie. Row r is query r / task.group, in head r % task.group of a group.

#include "primitives/operands"

// No index, and no distance in a binding.
const NONE = 0x80000000u;

struct Sequence {
  // Where its queries start, on the arrays' first two axes.
  entry: u32,
  first: u32,
  queries: u32,
  keys: u32,
  slot: u32,
  // Its length is out of range, and it is given no keys.
  is_bad: bool,
}

#for x in [x for x in present if x.name in ("sequences", "table", "lengths")]
fn index_in_${x.name}(row: u32, column: u32, columns: u32) -> u32 {
  let bits = read_${x.name}(Spot(Place(vec4u(row * columns + column, row, 0u, 0u)), 0u, 1u), 0u);
  return select(NONE, bits.low.x, bits.high.x == 0u);
}
#end

fn sequence_at(number: u32) -> Sequence {
  #if specs["sequences"].dtype
  let length = index_in_sequences(number, 1u, 4u);
  var sequence = Sequence(0u, index_in_sequences(number, 0u, 4u), length, length, index_in_sequences(number, 2u, 4u), false);
  #else
  var sequence = Sequence(number, 0u, task.queries, task.keys, number, false);
  #end
  #if specs["lengths"].dtype
  let keys = index_in_lengths(sequence.slot, 0u, 1u);
  sequence.is_bad = keys > task.columns * task.page_size;
  sequence.keys = select(keys, 0u, sequence.is_bad);
  #end
  return sequence;
}

// Of a packed batch: the last sequence that starts by `place`, where number s starts at `first * scale / grain + gap * s`.
// It comes with that start.
fn sequence_holding(place: u32, scale: u32, grain: u32, gap: u32) -> vec2u {
  var found = vec2u();
  var high = task.count;
  while (high - found.x > 1u) {
    let middle = (found.x + high) / 2u;
    let start = index_in_sequences(middle, 0u, 4u) * scale / grain + gap * middle;
    high = select(middle, high, start <= place);
    found = select(found, vec2u(middle, start), start <= place);
  }
  return found;
}

fn place_in(entry: u32, token: u32, tokens: u32, head: u32, heads: u32) -> Place {
  let row = entry * tokens + token;
  return Place(vec4u(row * heads + head, row, entry, 0u));
}

fn place_of_row(sequence: Sequence, head: u32, row: u32) -> Place {
  let token = sequence.first + row / task.group;
  return place_in(sequence.entry, token, task.queries, head * task.group + row % task.group, task.kv_heads * task.group);
}

#include "primitives/attention/paging"

// `index` is a key for the arrays like k, and otherwise a row.
#for x in present
#for by_key in [x.name in ("k", "v", "d_k", "d_v")]
#for size in ["task.value_size" if x.name in ("v", "y", "grad", "d_v", "new_v") else "task.size"]
fn start_in_${x.name}(sequence: Sequence, head: u32, index: u32) -> u32 {
  let place = place_of_${"key" if by_key else "row"}(sequence, head, index);
  return select(NONE, row_start(task.${x.name}, place) - task.${x.name}.start, ${"has_page(sequence, index)" if by_key else "true"});
}

// With zeros past the last channel. A token that has no page is NaN.
fn quad_of_${x.name}(start: u32, column: u32) -> vec4f {
  let at = spot_in(Place(), column, ${size});
  #if by_key and specs["table"].dtype
  let quad = select(widen_${x.dtype}(read_${x.name}(at, select(start, 0u, start == NONE))), vec4f(not_a_number()), start == NONE);
  #else
  let quad = widen_${x.dtype}(read_${x.name}(at, start));
  #end
  return select(vec4f(), quad, ${"at.count > 0u" if x.access == "quads" else "COMPONENTS < vec4u(at.count)"});
}

fn set_${x.name}(sequence: Sequence, head: u32, index: u32, column: u32, quad: vec4f) {
  write_${x.name}(spot_in(place_of_${"key" if by_key else "row"}(sequence, head, index), column, ${size}), narrow_${x.dtype}(quad));
}

// Of an operand with one number for each row, at an entry of its extra axis.
fn numbers_of_${x.name}(sequence: Sequence, head: u32, rows: vec4u, entry: u32) -> vec4f {
  var numbers: vec4f;
  for (var i = 0u; i < 4u; i++) {
    numbers[i] = quad_of_${x.name}(start_in_${x.name}(sequence, head, rows[i]) + entry * task.${x.name}.pitch, 0u).x;
  }
  return numbers;
}
#end
#end
#end

fn spot_in(place: Place, column: u32, size: u32) -> Spot {
  let inside = column < size;
  return Spot(place, select(0u, column, inside), select(0u, min(size - column, 4u), inside));
}
