// The steps of the quantisers.

const LEAST_NORMAL = 0x1p-126f;

// What a peak is the greatest of. `max` may drop what is not finite, so that becomes a height too great to accept.
fn heights(x: vec4f) -> vec4f {
  return select(vec4f(HIGHEST), max(task.sign * x, task.other_sign * x), is_finite(x));
}

fn row_peaks() {
  var peaks = vec4f(-HIGHEST);
  for (var j = 0u; j < QUADS; j++) {
    peaks = max(peaks, inside(j, heights(load_x(j)), -HIGHEST));
  }
  store_y(0u, vec4f(task.sign * row_max(0u, peaks)));
}

fn column_peaks(j: u32) {
  var peaks = vec4f(-HIGHEST);
  for (var entry = first_entry(); entry < task.x.extra_size; entry += entry_step()) {
    peaks = max(peaks, heights(entry_of_x(j, entry)));
  }
  store_y(j, task.sign * column_reduce(j, peaks, true));
}

fn quotient(j: u32) -> vec4f {
  let scale = load_scale(j);
  return select(load_x(j) / scale, vec4f(), scale < vec4f(LEAST_NORMAL));
}

fn divide(j: u32) {
  store_y(j, opt_barrier(quotient(j)) * task.gain + task.offset);
}

fn nf4_levels(j: u32) {
  let ratio = quotient(j);
  var level = vec4f();
  #for border in NF4_BORDERS
  level += vec4f(ratio > vec4f(${border}));
  #end
  store_y(j, level);
}
