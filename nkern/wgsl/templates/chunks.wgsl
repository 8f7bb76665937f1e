// The time mixes' gradients along the keys, from checkpoints of the state and of its gradient.
//
// Once the scans have found the values of each token's terms (see `Dots`), every key and every chunk between checkpoints
// stands alone. A workgroup takes some keys of one chunk, and a thread two of them for one piece of it. It passes over
// the values once, a quad at a time: it sums what each piece adds to the state and to its gradient, carries the
// checkpoints to the piece's edges, and multiplies those with the piece's values. What happens within a piece then
// follows from those dot products and from the values' own, which are its Gram matrix. Decays are only ever multiplied.

#include "primitives/sequences"
#include "primitives/stacks"
#include "kernels/time_mix"

const PIECE = 8u;
const PIECES = ${checkpoint // 8}u;
const LANES = ${keys // 2}u;
const THREADS = ${checkpoint // 8 * keys // 2}u;
const WALKERS = 4u;
const TERMS = ${terms}u;
// A piece has a row for each term and token.
const ROWS = ${8 * terms}u;
const ROW_QUADS = ${2 * terms}u;

// Two keys' inputs, or their gradients.
struct Token {
  #for name in by_key
  ${name.removeprefix("log_")}: vec2f,
  #end
}

// The state S before a token becomes `decay * S + sum_m keys[m] values[m]`, and the gradient G of the state after it
// becomes `decay * G + sum_m d_keys[m] d_values[m]`.
struct Terms {
  keys: array<vec2f, TERMS>,
  d_keys: array<vec2f, TERMS>,
}

// Sums over the values: of S times `d_values`, G times `values`, S times G, and `values` times the gradient of y.
struct Dots {
  past: array<vec2f, TERMS>,
  future: array<vec2f, TERMS>,
  both: vec2f,
  now: array<f32, TERMS>,
}

var<private> piece: u32;
var<private> lane: u32;
var<private> head: u32;
var<private> first_key: u32;
var<private> start: u32;
var<private> stop: u32;

// A quad of the `values` and then of the `d_values`, for each term and token.
var<workgroup> slab: array<vec4f, 2u * TERMS * CHECKPOINT>;
// What each piece adds to the state and to its gradient. Later the Gram matrices, and last the results.
var<workgroup> board: array<vec4f, 4u * THREADS>;
var<workgroup> decays: array<vec2f, THREADS>;

fn table_entry(sequence: u32) -> vec2u {
  #if packed
  return read_sequences(Spot(Place(vec4u(sequence, 0u, 0u, 0u)), 0u, 4u), 0u).low.xy;
  #else
  return vec2u(sequence * task.length, task.length);
  #end
}

// Its first token, and the end of its sequence. An unused number has no tokens.
fn chunk_tokens(chunk: u32) -> vec2u {
  var sequence = 0u;
  var beyond = task.count;
  while (beyond - sequence > 1u) {
    let middle = (sequence + beyond) / 2u;
    let is_early = first_chunk(middle, table_entry(middle).x) <= chunk;
    sequence = select(sequence, middle, is_early);
    beyond = select(middle, beyond, is_early);
  }
  let entry = table_entry(sequence);
  return entry.x + vec2u((chunk - first_chunk(sequence, entry.x)) * CHECKPOINT, entry.y);
}

// Past the end of the sequence there are zeros, which change neither the state nor its gradient.
fn token_at(t: u32) -> Token {
  let token = start + piece * PIECE + t;
  var x: Token;
  #for name in by_key
  {
    let found = select(vec4f(), input_${name}(min(token, stop - 1u), head, first_key + lane / 2u * 4u), token < stop);
    let quad = ${"decay_of(found)" if name == "log_decay" else "found"};
    x.${name.removeprefix("log_")} = select(quad.xy, quad.zw, lane % 2u == 1u);
  }
  #end
  return x;
}

fn within_width(quad: vec4f, column: u32) -> vec4f {
  return select(vec4f(), quad, column + COMPONENTS < vec4u(task.width));
}

// The first half of the threads bring the `values`, and the second the `d_values`.
fn fetched(thread: u32, column: u32) -> array<vec4f, TERMS> {
  let side = thread / CHECKPOINT;
  let token = start + thread % CHECKPOINT;
  var quads: array<vec4f, TERMS>;
  if (token < stop) {
    if (side == 0u) {
      quads[0] = input_v(token, head, column);
    } else {
      quads[0] = input_grad(token, head, column);
    }
    #if terms > 1
    quads[1] = get_z(token_spot(side, token, head, column));
    #end
  }
  return quads;
}

fn row_of(side: u32, row: u32) -> vec4f {
  return slab[(side * TERMS + row / PIECE) * CHECKPOINT + piece * PIECE + row % PIECE];
}

// Of a piece, for one of this thread's two keys.
fn edge_at(side: u32, j: u32, of_piece: u32) -> u32 {
  return (2u * side + j) * THREADS + of_piece * LANES + lane;
}

fn post_added(side: u32, added: mat2x4f) {
  for (var j = 0u; j < 2u; j++) {
    board[edge_at(side, j, piece)] = added[j];
  }
}

// The threads of the first WALKERS pieces each carry one key of the state, or of its gradient, through the chunk.
fn checkpoint(chunk: u32, column: u32) -> vec4f {
  if (piece >= WALKERS) {
    return vec4f();
  }
  let key = min(first_key + 2u * lane + piece % 2u, task.width - 1u);
  return get_checkpoints(state_spot(piece / 2u * task.chunks + chunk, head, key, column));
}

// Replaces what each piece adds by what it starts from.
fn carry(kept: vec4f) {
  let side = piece / 2u;
  var carried = kept;
  for (var step = 0u; step < PIECES; step++) {
    let other = select(step, PIECES - 1u - step, side == 1u);
    let added = board[edge_at(side, piece % 2u, other)];
    board[edge_at(side, piece % 2u, other)] = carried;
    carried = decays[other * LANES + lane][piece % 2u] * carried + added;
  }
}

// The state before this thread's piece, or the gradient after it.
fn edge(side: u32) -> mat2x4f {
  return mat2x4f(board[edge_at(side, 0u, piece)], board[edge_at(side, 1u, piece)]);
}

fn outer(keys: vec2f, values: vec4f) -> mat2x4f {
  return mat2x4f(keys.x * values, keys.y * values);
}

// One of the `values` times one of the `d_values`.
fn gram(row: u32, d_row: u32) -> f32 {
  return board[(piece * LANES + row) * ROW_QUADS + d_row / 4u][d_row % 4u];
}

var<private> past: array<vec2f, ROWS>;
var<private> future: array<vec2f, ROWS>;

// Leaves `past` and `future` for the piece's edges, and the Gram matrix on the board. Gives the product of the edges.
fn over_values(thread: u32, chunk: u32) -> vec2f {
  var adding: array<vec2f, ROWS>;
  var d_adding: array<vec2f, ROWS>;
  var before = vec2f(1.0);
  for (var t = 0u; t < PIECE; t++) {
    let x = token_at(t);
    let terms = terms_v${version}(x);
    for (var m = 0u; m < TERMS; m++) {
      for (var s = 0u; s < PIECE; s++) {
        adding[m * PIECE + s] *= select(vec2f(1.0), x.decay, s < t);
      }
      adding[m * PIECE + t] = terms.keys[m];
      d_adding[m * PIECE + t] = terms.d_keys[m] * before;
    }
    before *= x.decay;
  }
  decays[thread] = before;

  var both = vec2f();
  var own_gram: array<vec4f, ROW_QUADS>;
  var ahead = fetched(thread, 0u);
  for (var column = 0u; column < task.width; column += 4u) {
    for (var m = 0u; m < TERMS; m++) {
      slab[(thread / CHECKPOINT * TERMS + m) * CHECKPOINT + thread % CHECKPOINT] = within_width(ahead[m], column);
    }
    let kept = checkpoint(chunk, column);
    ahead = fetched(thread, column + 4u);
    workgroupBarrier();
    var added = mat2x4f();
    var d_added = mat2x4f();
    for (var row = 0u; row < ROWS; row++) {
      added += outer(adding[row], row_of(0u, row));
      d_added += outer(d_adding[row], row_of(1u, row));
    }
    post_added(0u, added);
    post_added(1u, d_added);
    workgroupBarrier();
    if (piece < WALKERS) {
      carry(within_width(kept, column));
    }
    workgroupBarrier();
    let state = edge(0u);
    let gradient = edge(1u);
    let own = row_of(0u, lane % ROWS);
    for (var row = 0u; row < ROWS; row++) {
      let d_values = row_of(1u, row);
      past[row] += d_values * state;
      future[row] += row_of(0u, row) * gradient;
      own_gram[row / 4u][row % 4u] += dot(own, d_values);
    }
    both += vec2f(dot(state[0], gradient[0]), dot(state[1], gradient[1]));
    workgroupBarrier();
  }
  for (var q = 0u; q < ROW_QUADS; q++) {
    board[thread * ROW_QUADS + q] = own_gram[q];
  }
  workgroupBarrier();
  return both;
}

// Moves each dot product from the piece's edge to its own token.
fn within_piece(edges: vec2f) -> array<Token, PIECE> {
  var xs: array<Token, PIECE>;
  var terms: array<Terms, PIECE>;
  for (var t = 0u; t < PIECE; t++) {
    xs[t] = token_at(t);
    terms[t] = terms_v${version}(xs[t]);
  }
  // The state before a token times the gradient after the piece, and then times that after the token.
  var across = edges;
  var both: array<vec2f, PIECE>;
  #for t in range(8)
  both[${t}] = across;
  across *= xs[${t}].decay;
  for (var m = 0u; m < TERMS; m++) {
    across += terms[${t}].keys[m] * future[m * PIECE + ${t}u];
  }
  #for s in range(7, t, -1)
  both[${t}] *= xs[${s}].decay;
  for (var n = 0u; n < TERMS; n++) {
    let row = n * PIECE + ${s}u;
    both[${t}] += terms[${s}].d_keys[n] * past[row];
    past[row] *= xs[${t}].decay;
    for (var m = 0u; m < TERMS; m++) {
      past[row] += terms[${t}].keys[m] * gram(m * PIECE + ${t}u, row);
    }
  }
  #end
  #end
  #for t in range(7, 0, -1)
  for (var s = 0u; s < ${t}u; s++) {
    for (var m = 0u; m < TERMS; m++) {
      let row = m * PIECE + s;
      future[row] *= xs[${t}].decay;
      for (var n = 0u; n < TERMS; n++) {
        future[row] += terms[${t}].d_keys[n] * gram(row, n * PIECE + ${t}u);
      }
    }
  }
  #end
  for (var t = 0u; t < PIECE; t++) {
    var dots: Dots;
    dots.both = both[t];
    for (var m = 0u; m < TERMS; m++) {
      dots.past[m] = past[m * PIECE + t];
      dots.future[m] = future[m * PIECE + t];
      dots.now[m] = gram(m * PIECE + t, t);
    }
    xs[t] = gradients_v${version}(dots, xs[t]);
  }
  return xs;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  let chunk = task.first_chunk + group / task.shares / task.heads;
  // Barriers follow, and a browser takes a private variable to differ from thread to thread.
  let tokens = chunk_tokens(chunk);
  if (group >= task.workgroups || tokens.x >= tokens.y) {
    return;
  }
  start = tokens.x;
  stop = tokens.y;
  head = group / task.shares % task.heads;
  first_key = group % task.shares * 2u * LANES;
  piece = thread / LANES;
  lane = thread % LANES;
  let found = within_piece(over_values(thread, chunk));

  // A store takes a quad of keys, so neighbours trade: each has one of two tokens.
  #for name in by_key
  workgroupBarrier();
  for (var t = 0u; t < 4u; t++) {
    board[t * THREADS + thread] = vec4f(found[2u * t].${name.removeprefix("log_")}, found[2u * t + 1u].${name.removeprefix("log_")});
  }
  workgroupBarrier();
  for (var t = 0u; t != 4u; t++) {
    let low = board[t * THREADS + (thread & ~1u)];
    let high = board[t * THREADS + (thread | 1u)];
    let token = start + piece * PIECE + 2u * t + lane % 2u;
    if (token < stop) {
      gradient_${name}(token, head, first_key + lane / 2u * 4u, select(vec4f(low.xy, high.xy), vec4f(low.zw, high.zw), lane % 2u == 1u));
    }
  }
  #end
}
