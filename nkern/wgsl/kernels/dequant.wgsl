// The formats of a weight. primitives/weights.wgsl lists what each one defines.

#if decoder == "dense"
// Weights that are stored as they are.

alias Row = u32;
alias Columns = u32;
alias Stored = values_Words;

fn open_decoder(thread: u32) {
}

fn row_at(n: u32) -> Row {
  return start_of_values(n, task.n);
}

fn columns_at(k: u32) -> Columns {
  return k;
}

fn fetch(row: Row, k: u32) -> Stored {
  return words_of_values(row, k, task.k);
}

fn decoded(row: Row, columns: Columns, stored: Stored) -> Vec {
  return widened_values(stored);
}

fn weighted(row: Row, columns: Columns, stored: Stored, x: Vec) -> f32 {
  return dot_vecs(widened_values(stored), x);
}

#elif decoder == "int8"
// W[n, k] = codes[n, k] / 255 * ry[n] * rx[k] + my[n] + mx[k]

struct Row {
  start: u32,
  gain: f32,
  least: f32,
}

struct Columns {
  gains: Vec,
  least: Vec,
}

alias Stored = codes_Words;

fn open_decoder(thread: u32) {
}

fn row_at(n: u32) -> Row {
  let ry = bitcast<f32>(word_of_ry(start_of_ry(n, task.n)));
  let my = bitcast<f32>(word_of_my(start_of_my(n, task.n)));
  return Row(start_of_codes(n, task.n), ry / 255.0, my);
}

fn columns_at(k: u32) -> Columns {
  return Columns(vec_of_rx(task.rx.start, k, task.k), vec_of_mx(task.mx.start, k, task.k));
}

fn fetch(row: Row, k: u32) -> Stored {
  return words_of_codes(row.start, k, task.k);
}

// GPUs convert integers more slowly than they read bytes. A byte under 0x64 is the half-precision 1024 + byte.
fn bytes_of(word: u32) -> vec4f {
  let pairs = (vec2u(word, word >> 8u) & vec2u(0x00ff00ffu)) | vec2u(0x64006400u);
  return unpack_float16(pairs).xzyw - 1024.0;
}

fn decoded(row: Row, columns: Columns, stored: Stored) -> Vec {
  var vec: Vec;
  for (var q = 0u; q < QUADS; q++) {
    vec[q] = bytes_of(stored[q]) * row.gain * columns.gains[q] + columns.least[q] + row.least;
  }
  return vec;
}

// The three terms nearly cancel, so they meet in each vector, before any has grown large.
fn weighted(row: Row, columns: Columns, stored: Stored, x: Vec) -> f32 {
  var codes: Vec;
  var scaled: Vec;
  var sums = vec4f();
  for (var q = 0u; q < QUADS; q++) {
    codes[q] = bytes_of(stored[q]);
    scaled[q] = x[q] * columns.gains[q];
    sums += x[q];
  }
  return row.gain * dot_vecs(codes, scaled) + row.least * dot(sums, vec4f(1.0)) + dot_vecs(columns.least, x);
}

#elif decoder == "nf4"
// W[n, k] = levels[codes[n, k]] * absmax[n, k / BLOCK], with two codes to a byte.

const BLOCK = ${block_size}u;

// Each level has a bank to itself, so any pattern of look-ups takes one turn.
var<workgroup> levels: array<f32, 16>;

struct Row {
  codes: u32,
  absmax: u32,
}

alias Columns = u32;

struct Stored {
  codes: codes_Words,
  scales: vec4f,
}

fn open_decoder(thread: u32) {
  if (thread == 0u) {
    #for code in range(16)
    levels[${code}] = ${levels[code]};
    #end
  }
  workgroupBarrier();
}

fn row_at(n: u32) -> Row {
  return Row(start_of_codes(n, task.n), start_of_absmax(n, task.n));
}

fn columns_at(k: u32) -> Columns {
  return k;
}

fn scale_at(row: Row, k: u32) -> f32 {
  return bitcast<f32>(word_of_absmax(row.absmax + (task.into_block + k) / BLOCK));
}

fn fetch(row: Row, k: u32) -> Stored {
  var scales = vec4f(scale_at(row, k));
  #if block_size % 4
  for (var i = 1u; i < 4u; i++) {
    scales[i] = scale_at(row, min(k + i, task.k - 1u));
  }
  #end
  return Stored(words_of_codes(row.codes, k / 2u, (task.k + 1u) / 2u), scales);
}

fn levels_of(stored: Stored) -> Vec {
  var vec: Vec;
  for (var q = 0u; q < QUADS; q++) {
    let codes = (vec4u(stored.codes[q / 2u]) >> (q % 2u * 16u + 4u * COMPONENTS)) & vec4u(15u);
    vec[q] = vec4f(levels[codes.x], levels[codes.y], levels[codes.z], levels[codes.w]);
  }
  return vec;
}

fn decoded(row: Row, columns: Columns, stored: Stored) -> Vec {
  var vec = levels_of(stored);
  for (var q = 0u; q < QUADS; q++) {
    vec[q] *= stored.scales;
  }
  return vec;
}

fn weighted(row: Row, columns: Columns, stored: Stored, x: Vec) -> f32 {
  return dot_vecs(levels_of(stored), x) * stored.scales.x;
}

#end
