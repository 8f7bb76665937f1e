// Products on tiles of 64 x 64, with TERMS of each factor at a time passing through workgroup memory as float32.
// A thread has eight of a tile's rows, as two quads, in each of four columns.

const THREADS = 128u;
const SIDE = 64u;
const TERMS = 32u;
const QUADS = 16u;
const RIGHT = 512u;

// By column, and then by quad of rows.
alias Tile = array<vec4f, 8u>;

// By term, and then by quad: of the left factor, and from RIGHT on of the right one.
var<workgroup> stage: array<vec4f, 2u * RIGHT>;

var<private> thread: u32;

// A thread's first quad of rows, and its quad of columns. Neighbours share one or the other, which halves a load's cost.
fn own() -> vec2u {
  return vec2u((thread & 1u) | ((thread >> 1u) & 6u), ((thread >> 1u) & 1u) | ((thread >> 3u) & 14u));
}

fn own_quad(i: u32) -> u32 {
  return 8u * i + own().x;
}

// The quad of rows that a thread stages for dot products, and its quad of terms.
fn staged() -> vec2u {
  return vec2u((thread & 7u) | ((thread >> 2u) & 8u), ((thread >> 3u) & 3u) | ((thread >> 4u) & 4u));
}

fn multiplied(before: Tile) -> Tile {
  var sums = before;
  for (var turn = 0u; turn != TERMS / 8u; turn++) {
    // The mask shows a compiler that the indices need no bounds checks.
    let first = (turn & 3u) * 8u * QUADS;
    for (var term = 0u; term < 8u; term++) {
      let right = stage[first + own().y + (RIGHT + term * QUADS)];
      for (var i = 0u; i < 2u; i++) {
        let left = stage[first + own().x + (8u * i + term * QUADS)];
        for (var j = 0u; j < 4u; j++) {
          sums[2u * j + i] = fma(left, vec4f(right[j]), sums[2u * j + i]);
        }
      }
    }
  }
  return sums;
}

#for x in present
// Where the staged rows of a tile start. Past `stop` the last is repeated.
fn starts_in_${x.name}(sequence: Sequence, head: u32, first: u32, stop: u32) -> vec4u {
  var starts: vec4u;
  for (var i = 0u; i < 4u; i++) {
    starts[i] = start_in_${x.name}(sequence, head, min(first + 4u * staged().x + i, stop - 1u));
  }
  return starts;
}

fn block_of_${x.name}(starts: vec4u, column: u32) -> mat4x4f {
  var block: mat4x4f;
  for (var i = 0u; i < 4u; i++) {
    block[i] = quad_of_${x.name}(starts[i], column);
  }
  return block;
}
#end

#for pair in [("q", "k"), ("k", "q"), ("grad", "v"), ("v", "grad")]
// `rows` and `columns` are ranges, which may go on past the tile.
fn dots_of_${pair[0]}_${pair[1]}(sequence: Sequence, head: u32, rows: vec2u, columns: vec2u) -> Tile {
  let lefts = starts_in_${pair[0]}(sequence, head, rows.x, rows.y);
  let rights = starts_in_${pair[1]}(sequence, head, columns.x, columns.y);
  var sums = Tile();
  for (var turn = 0u; turn != ${turns if "q" in pair else value_turns}u; turn++) {
    let left = transpose(block_of_${pair[0]}(lefts, turn * TERMS + 4u * staged().y));
    let right = transpose(block_of_${pair[1]}(rights, turn * TERMS + 4u * staged().y));
    workgroupBarrier();
    for (var i = 0u; i < 4u; i++) {
      stage[(4u * staged().y + i) * QUADS + staged().x] = left[i];
      stage[(4u * staged().y + i) * QUADS + staged().x + RIGHT] = right[i];
    }
    workgroupBarrier();
    sums = multiplied(sums);
  }
  return sums;
}
#end

// A tile for each SIDE channels of the result.
const SLABS = ${slabs}u;
var<private> totals: array<Tile, SLABS>;

// Add `weights` times the columns' rows of the array that is weighed. Each half has two of every thread's columns.
fn add_weighted(weights: Tile, sequence: Sequence, head: u32, columns: vec2u) {
  for (var half = 0u; half < 2u; half++) {
    var starts: vec4u;
    for (var i = 0u; i < 4u; i++) {
      let term = 8u * i + thread / QUADS;
      let column = columns.x + 4u * (term % QUADS) + 2u * half + term / QUADS;
      starts[i] = start_in_${weighed}(sequence, head, min(column, columns.y - 1u));
    }
    for (var slab = 0u; slab < SLABS; slab++) {
      let block = block_of_${weighed}(starts, slab * SIDE + 4u * (thread % QUADS));
      workgroupBarrier();
      for (var i = 0u; i < 4u; i++) {
        if (slab == 0u) {
          stage[(i / 2u * QUADS + own().y) * QUADS + own_quad(i % 2u)] = weights[4u * half + i];
        }
        stage[RIGHT + i * THREADS + thread] = block[i];
      }
      workgroupBarrier();
      totals[slab] = multiplied(totals[slab]);
    }
  }
}

// Over all the threads that have these rows. `greatest` is a constant.
fn across_columns(parts: array<vec4f, 2u>, greatest: bool) -> array<vec4f, 2u> {
  workgroupBarrier();
  for (var i = 0u; i < 2u; i++) {
    stage[own().y * QUADS + own_quad(i)] = parts[i];
  }
  workgroupBarrier();
  var found: array<vec4f, 2u>;
  for (var i = 0u; i < 2u; i++) {
    found[i] = stage[own_quad(i)];
    for (var other = 1u; other < QUADS; other++) {
      let part = stage[other * QUADS + own_quad(i)];
      found[i] = select(found[i] + part, max(found[i], part), greatest);
    }
  }
  return found;
}
