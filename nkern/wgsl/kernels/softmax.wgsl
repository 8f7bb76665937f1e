// Softmax, its logarithm, and their gradients. A thread reads its quads before it stores to them, so it can run in place.

// Those that are ruled out are -HIGHEST.
fn logits(j: u32) -> vec4f {
  let x = load_x(j);
  let mask = load_mask_or(j, -0.0);
  // Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
  let sum = bitcast<vec4u>(opt_barrier(x * task.scale + mask));
  let masked = (bitcast<vec4u>(mask) == NEGATIVE_INFINITY_BITS) & is_finite(x);
  return with_floor(bitcast<vec4f>(select(sum, NEGATIVE_INFINITY_BITS, masked)));
}

// A row with no finite peak is NaN.
fn if_peaked(peak: f32, result: f32) -> f32 {
  return select(not_a_number(), result, is_peak(peak));
}

fn softmax() {
  var v: Tile;
  var peaks = vec4f(-HIGHEST);
  for (var j = 0u; j < QUADS; j++) {
    v[j] = logits(j);
    peaks = max(peaks, inside(j, v[j], -HIGHEST));
  }
  // `max` may drop a NaN, but then the mass carries it to the whole row.
  let peak = row_max(0u, peaks);
  var masses = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    v[j] = unless_nan(v[j], decay(v[j] - peak));
    masses += inside(j, v[j], 0.0);
  }
  let share = if_peaked(peak, 1.0 / row_sum(1u, masses));
  for (var j = 0u; j < QUADS; j++) {
    store_y(j, v[j] * share);
  }
}

fn softmax_bwd() {
  var g: Tile;
  var y: Tile;
  var products = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    g[j] = load_grad(j);
    y[j] = load_y(j);
    products += inside(j, g[j] * y[j], 0.0);
  }
  let dot_dy_y = row_sum(0u, products);
  for (var j = 0u; j < QUADS; j++) {
    store_d_x(j, task.scale * y[j] * (g[j] - dot_dy_y));
  }
}

fn log_softmax() {
  var v: Tile;
  var peaks = vec4f(-HIGHEST);
  for (var j = 0u; j < QUADS; j++) {
    v[j] = load_x(j);
    peaks = max(peaks, inside(j, with_floor(v[j]), -HIGHEST));
  }
  let peak = row_max(0u, peaks);
  var masses = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    v[j] = opt_barrier(v[j] - peak);
    masses += inside(j, unless_nan(v[j], decay(v[j])), 0.0);
  }
  let mass = row_sum(1u, masses);
  let log_mass = if_peaked(peak, unless_nan(vec4f(mass), vec4f(precise_log(mass))).x);
  for (var j = 0u; j < QUADS; j++) {
    store_y(j, v[j] - log_mass);
  }
}

fn log_softmax_bwd() {
  var g: Tile;
  var y: Tile;
  var terms = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    g[j] = load_grad(j);
    y[j] = load_y(j);
    terms += inside(j, g[j], 0.0);
  }
  let sum_dy = row_sum(0u, terms);
  for (var j = 0u; j < QUADS; j++) {
    store_d_x(j, g[j] - unless_nan(y[j], exp(clamped(y[j], 200.0))) * sum_dy);
  }
}
