// The formats of a weight. primitives/weights.wgsl lists what each one defines.

#if form.levels
// Each level has a bank to itself, so any pattern of look-ups takes one turn.
var<workgroup> levels: array<f32, 16>;
#end

fn open_decoder(thread: u32) {
  #if form.levels
  if (thread == 0u) {
    #for code in range(16)
    levels[${code}] = ${form.levels[code]};
    #end
  }
  workgroupBarrier();
  #end
}

#if decoder != "int8"
alias Columns = u32;

fn columns_at(k: u32) -> Columns {
  return k;
}
#end

#if decoder == "dense"
// Weights that are stored as they are.

alias Row = u32;
alias Stored = values_Words;

fn row_at(n: u32) -> Row {
  return start_of_values(n, task.n);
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

#else
// Any format with blocks, as ir/formats.py describes them.

// Where a row starts in each plane.
struct Row {
  #for plane in planes
  ${plane}: u32,
  #end
}

struct Stored {
  #for plane in planes
  ${plane}: ${"vec4u" if plane == "scales" and block_size % 4 else plane + "_Words"},
  #end
}

fn row_at(n: u32) -> Row {
  var row: Row;
  #for plane in planes
  row.${plane} = start_of_${plane}(n, task.n);
  #end
  return row;
}

#for plane in planes
// The element of a row that has weight `k`'s share.
fn column_of_${plane}(k: u32) -> u32 {
  return (k${" + task.into_block" if plane == "scales" and not form.block_size else ""}) / ${dict(covers)[plane]}u;
}
#end

fn fetch(row: Row, k: u32) -> Stored {
  var stored: Stored;
  #for plane in planes
  #if plane == "scales" and block_size % 4
  for (var i = 0u; i < 4u; i++) {
    stored.scales[i] = word_of_scales(row.scales + column_of_scales(min(k + i, task.k - 1u)));
  }
  #else
  stored.${plane} = words_of_${plane}(row.${plane}, column_of_${plane}(k), column_of_${plane}(task.k - 1u) + 1u);
  #end
  #end
  return stored;
}

// Each plane's share of the vector, from its lowest bit.
fn lowered(row: Row, k: u32, fetched: Stored) -> Stored {
  var stored = fetched;
  #for plane in [plane for plane in planes if not (plane == "scales" and block_size % 4)]
  stored.${plane} = lowered_${plane}(fetched.${plane}, row.${plane}, column_of_${plane}(k));
  #end
  #if form.high_bits * quads == 1
  stored.high[0] >>= k % 8u;
  #end
  return stored;
}

// The integer under `mask << shift`, less `zero`. GPUs convert integers slowly, so it becomes the mantissa of a float
// whose unit is there. With an exponent that is no constant, one instruction does both the `&` and the `|`.
fn field(word: u32, mask: u32, shift: u32, zero: f32) -> f32 {
  let exponent = (150u - shift) << 23u;
  return bitcast<f32>((word & (mask << shift)) | (exponent + task.zero)) - (bitcast<f32>(exponent) + zero);
}

fn bytes_of(word: u32) -> vec4f {
  const ZERO = ${form.zero}.0;
  let upper = word >> 16u;
  return vec4f(field(word, 255u, 0u, ZERO), field(word, 255u, 8u, ZERO), field(upper, 255u, 0u, ZERO), field(upper, 255u, 8u, ZERO));
}

// The high bits of eight codes, each at the foot of a nibble.
fn spread(high: u32) -> u32 {
  #if form.high_bits == 1
  let fours = ((high & 0xffu) * 0x1001u) & 0x000f000fu;
  let twos = (fours * 0x41u) & 0x03030303u;
  return (twos * 9u) & 0x11111111u;
  #else
  let fours = (high & 0xffu) | ((high & 0xff00u) << 8u);
  let twos = (fours | (fours << 4u)) & 0x0f0f0f0fu;
  return (twos | (twos << 2u)) & 0x33333333u;
  #end
}

// What a quad's codes stand for, before their scale.
fn values_of(stored: Stored, q: u32) -> vec4f {
  #if form.codes_per_byte == 1
  return bytes_of(stored.codes[q]);
  #elif form.high_bits
  let low = stored.codes[q / 2u];
  let first = q / 2u * ${8 * form.high_bits}u;
  let high = spread(stored.high[first / 32u] >> (first % 32u));
  let even = bytes_of((low & 0x0f0f0f0fu) | ((high << 4u) & 0xf0f0f0f0u));
  let odd = bytes_of(((low >> 4u) & 0x0f0f0f0fu) | (high & 0xf0f0f0f0u));
  return select(vec4f(even.xy, odd.xy), vec4f(even.zw, odd.zw), q % 2u == 1u).xzyw;
  #else
  let codes = stored.codes[q / 2u] >> (q % 2u * 16u);
  var values: vec4f;
  for (var i = 0u; i < 4u; i++) {
    #if form.levels
    values[i] = levels[(codes >> (4u * i)) & 15u];
    #else
    values[i] = field(codes, 15u, 4u * i, ${form.zero}.0);
    #end
  }
  return values;
  #end
}

#for plane in ("scales", "offsets")
// Of each weight of a quad.
fn ${plane}_of(stored: Stored) -> vec4f {
  #if plane not in planes
  return vec4f(-0.0);
  #elif specs[plane].dtype == "float32"
  return bitcast<vec4f>(vec4u(stored.${plane}${"" if block_size % 4 else "[0]"}));
  #elif specs[plane].dtype == "float16"
  return vec4f(unpack2x16float(stored.${plane}[0]).x);
  #else
  return vec4f(field(stored.${plane}[0], 255u, 0u, ${form.scale_zero}.0) * unpack2x16float(stored.super_${plane}[0]).x);
  #end
}
#end

fn decoded(row: Row, columns: Columns, fetched: Stored) -> Vec {
  let stored = lowered(row, columns, fetched);
  var vec: Vec;
  for (var q = 0u; q < QUADS; q++) {
    vec[q] = fma(values_of(stored, q), scales_of(stored), offsets_of(stored));
  }
  return vec;
}

fn weighted(row: Row, columns: Columns, fetched: Stored, x: Vec) -> f32 {
  let stored = lowered(row, columns, fetched);
  var values: Vec;
  var sums = vec4f();
  for (var q = 0u; q < QUADS; q++) {
    values[q] = values_of(stored, q);
    sums += x[q];
  }
  let scaled = dot_vecs(values, x) * scales_of(stored).x;
  return ${"fma(dot(sums, vec4f(1.0)), offsets_of(stored).x, scaled)" if "offsets" in planes else "scaled"};
}

#end
