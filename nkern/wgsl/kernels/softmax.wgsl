// Softmax, its logarithm, and their gradients. A thread reads its quads before it stores to them, so it can run in place.

fn logits(j: u32) -> vec4f {
  let x = load_x(j);
  let mask = load_mask_or(j, -0.0);
  // Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
  let sum = bitcast<vec4u>(opt_barrier(x * task.scale + mask));
  let masked = (bitcast<vec4u>(mask) == NEGATIVE_INFINITY_BITS) & is_finite(x);
  return bitcast<vec4f>(select(sum, NEGATIVE_INFINITY_BITS, masked));
}

fn softmax() {
  var v: Tile;
  var ends = NO_EXTREMES;
  for (var j = 0u; j < QUADS; j++) {
    v[j] = logits(j);
    ends = with_terms(ends, inside(j, v[j], -HIGHEST));
  }
  let peak = row_max(0u, peaks_of(ends));
  var masses = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    v[j] = mass_of(v[j], peak);
    masses += inside(j, v[j], 0.0);
  }
  let mass = row_sum(1u, masses);
  let share = if_peaked(peak, mass, 1.0 / mass);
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
  var ends = NO_EXTREMES;
  for (var j = 0u; j < QUADS; j++) {
    v[j] = load_x(j);
    ends = with_terms(ends, inside(j, v[j], -HIGHEST));
  }
  let peak = row_max(0u, peaks_of(ends));
  var masses = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    v[j] = opt_barrier(v[j] - peak);
    masses += inside(j, mass_of(v[j], 0.0), 0.0);
  }
  let mass = row_sum(1u, masses);
  let log_mass = if_peaked(peak, mass, precise_log(mass));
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
