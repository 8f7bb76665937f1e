// W[n, k] = codes[n, k] / 255 * ry[n] * rx[k] + my[n] + mx[k]

struct Row {
  start: u32,
  gain: f32,
  least: f32,
}

struct Columns {
  gains: Run,
  least: Run,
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
  return Columns(run_of_rx(task.rx.start, k, task.k), run_of_mx(task.mx.start, k, task.k));
}

fn fetch(row: Row, k: u32) -> Stored {
  return words_of_codes(row.start, k, task.k);
}

// GPUs convert integers more slowly than they read bytes. A byte under 0x64 is the half-precision 1024 + byte.
fn bytes_of(word: u32) -> vec4f {
  let pairs = (vec2u(word, word >> 8u) & vec2u(0x00ff00ffu)) | vec2u(0x64006400u);
  return unpack_float16(pairs).xzyw - 1024.0;
}

fn decoded(row: Row, columns: Columns, stored: Stored) -> Run {
  var run: Run;
  for (var q = 0u; q < QUADS; q++) {
    run[q] = bytes_of(stored[q]) * row.gain * columns.gains[q] + columns.least[q] + row.least;
  }
  return run;
}

// The three terms nearly cancel, so they meet in each run, before any has grown large.
fn weighted(row: Row, columns: Columns, stored: Stored, x: Run) -> f32 {
  var codes: Run;
  var scaled: Run;
  var sums = vec4f();
  for (var q = 0u; q < QUADS; q++) {
    codes[q] = bytes_of(stored[q]);
    scaled[q] = x[q] * columns.gains[q];
    sums += x[q];
  }
  return row.gain * dot_runs(codes, scaled) + row.least * dot(sums, vec4f(1.0)) + dot_runs(columns.least, x);
}
