// Softmax and its gradient. A thread reads its quads before it stores to them, so it can run in place.

fn logits(j: u32) -> vec4f {
  // Rounded here for good: merged with the subtraction of the peak, a huge logit would not cancel with itself.
  return settled(load_x(j) * task.scale + load_mask_or(j, -0.0));
}

fn softmax() {
  var v: Tile;
  var peaks = vec4f(-infinity());
  for (var j = 0u; j < QUADS; j++) {
    v[j] = logits(j);
    peaks = max(peaks, inside(j, v[j], -infinity()));
  }
  // `max` may drop a NaN, but then the mass carries it to the whole row.
  let peak = row_max(0u, peaks);
  var masses = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    v[j] = unless_nan(v[j] - peak, exp(v[j] - peak));
    masses += inside(j, v[j], 0.0);
  }
  let share = 1.0 / row_sum(1u, masses);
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
  let along = row_sum(0u, products);
  for (var j = 0u; j < QUADS; j++) {
    store_d_x(j, task.scale * y[j] * (g[j] - along));
  }
}
