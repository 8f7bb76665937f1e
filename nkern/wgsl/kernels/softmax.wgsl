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
  var products = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    products += inside(j, load_grad(j) * load_y(j), 0.0);
  }
  let dot_dy_y = row_sum(0u, products);
  for (var j = 0u; j < QUADS; j++) {
    store_d_x(j, task.scale * load_y(j) * (load_grad(j) - dot_dy_y));
  }
}

fn log_softmax() {
  var ends = NO_EXTREMES;
  for (var j = 0u; j < QUADS; j++) {
    ends = with_terms(ends, inside(j, load_x(j), -HIGHEST));
  }
  let peak = row_max(0u, peaks_of(ends));
  var masses = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    masses += inside(j, mass_of(load_x(j), peak), 0.0);
  }
  let mass = row_sum(1u, masses);
  let log_mass = if_peaked(peak, mass, precise_log(mass));
  for (var j = 0u; j < QUADS; j++) {
    store_y(j, opt_barrier(load_x(j) - peak) - log_mass);
  }
}

fn log_softmax_bwd() {
  var terms = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    terms += inside(j, load_grad(j), 0.0);
  }
  let sum_dy = row_sum(0u, terms);
  for (var j = 0u; j < QUADS; j++) {
    let y = load_y(j);
    store_d_x(j, load_grad(j) - unless_nan(y, exp(clamped(y, 200.0))) * sum_dy);
  }
}
