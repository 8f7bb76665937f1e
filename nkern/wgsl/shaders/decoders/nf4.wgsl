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
    levels[${code}] = ${NF4_LEVELS[code]};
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

fn levels_of(stored: Stored) -> Run {
  var run: Run;
  for (var q = 0u; q < QUADS; q++) {
    let codes = (vec4u(stored.codes[q / 2u]) >> (q % 2u * 16u + 4u * LANE_NUMBERS)) & vec4u(15u);
    run[q] = vec4f(levels[codes.x], levels[codes.y], levels[codes.z], levels[codes.w]);
  }
  return run;
}

fn decoded(row: Row, columns: Columns, stored: Stored) -> Run {
  var run = levels_of(stored);
  for (var q = 0u; q < QUADS; q++) {
    run[q] *= stored.scales;
  }
  return run;
}

fn weighted(row: Row, columns: Columns, stored: Stored, x: Run) -> f32 {
  return dot_runs(levels_of(stored), x) * stored.scales.x;
}
