// RMS and layer norm, and their gradients. The template has read `grad`, `x` and `residual` before any store,
// so they can run in place.

const NONE = vec4f();

fn summed(j: u32) -> vec4f {
  #if "residual" in forms and forms["residual"].dtype
  return rounded_as_residual(load_x(j) + load_residual(j));
  #else
  return load_x(j);
  #end
}

// The mean, but for its rounding: a large one is off by a `drift` that the next round measures.
fn rough_mean() -> f32 {
  var total = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    total += inside(j, summed(j), 0.0);
    #if "pre_norm" in forms
    store_pre_norm(j, summed(j));
    #end
  }
  return settled(vec4f(row_mean(0u, total))).x;
}

fn centred(j: u32, mean: f32) -> vec4f {
  return inside(j, settled(summed(j) - mean), 0.0);
}

fn scale_of(squares: f32, drift: f32) -> f32 {
  let variance = vec4f(squares - drift * drift);
  return inverseSqrt(unless_nan(variance, max(variance, vec4f())).x + task.eps);
}

fn rms_norm() {
  var squares = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let v = inside(j, summed(j), 0.0);
    squares += v * v;
  }
  let scale = inverseSqrt(row_mean(0u, squares) + task.eps);
  for (var j = 0u; j < QUADS; j++) {
    store_y(j, summed(j) * scale * (load_weight_or(j, 1.0) + task.weight_offset));
    store_pre_norm(j, summed(j));
  }
}

fn layer_norm() {
  let mean = rough_mean();
  var offsets = vec4f();
  var squares = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let v = centred(j, mean);
    offsets += v;
    squares += v * v;
  }
  let means = row_means(1u, 2u, offsets, squares, NONE, NONE);
  let drift = means[0];
  let scale = scale_of(means[1], drift);
  for (var j = 0u; j < QUADS; j++) {
    store_y(j, (centred(j, mean) - drift) * scale * load_weight_or(j, 1.0) + load_bias_or(j, -0.0));
  }
}

fn rms_norm_bwd() {
  var squares = vec4f();
  var products = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let v = inside(j, load_x(j), 0.0);
    squares += v * v;
    products += inside(j, load_grad(j) * (load_weight_or(j, 1.0) + task.weight_offset) * v, 0.0);
  }
  let means = row_means(0u, 2u, squares, products, NONE, NONE);
  let scale = inverseSqrt(means[0] + task.eps);
  let along = means[1] * scale;
  for (var j = 0u; j < QUADS; j++) {
    let g = load_grad(j);
    let normed = load_x(j) * scale;
    let weighted = g * (load_weight_or(j, 1.0) + task.weight_offset);
    store_d_x(j, (weighted - normed * along) * scale + load_grad_pre_norm_or(j, -0.0));
    accumulate_d_weight(j, g * normed);
  }
}

fn layer_norm_bwd() {
  let mean = rough_mean();
  var offsets = vec4f();
  var squares = vec4f();
  var grads = vec4f();
  var products = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let v = centred(j, mean);
    let weighted = inside(j, load_grad(j) * load_weight_or(j, 1.0), 0.0);
    offsets += v;
    squares += v * v;
    grads += weighted;
    products += weighted * v;
  }
  let means = row_means(1u, 4u, offsets, squares, grads, products);
  let drift = means[0];
  let level = means[2];
  let scale = scale_of(means[1], drift);
  let along = (means[3] - drift * level) * scale;
  for (var j = 0u; j < QUADS; j++) {
    let g = load_grad(j);
    let normed = (centred(j, mean) - drift) * scale;
    let weighted = g * load_weight_or(j, 1.0);
    store_d_x(j, (weighted - level - normed * along) * scale + load_grad_pre_norm_or(j, -0.0));
    accumulate_d_weight(j, g * normed);
    accumulate_d_bias(j, g);
  }
  store_means(0u, vec4f(mean));
  store_drifts(0u, vec4f(drift));
  store_scales(0u, vec4f(scale));
}

// Group norm's parameter gradients for one channel of one image.
fn channel_sums() {
  var products = vec4f();
  var grads = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let g = inside(j, load_grad(j), 0.0);
    products += g * inside(j, settled(load_x(j) - load_means(j)) - load_drifts(j), 0.0);
    grads += g;
  }
  let sums = row_sums(0u, 2u, products, grads, NONE, NONE);
  store_d_weight(0u, sums[0] * load_scales(0u));
  store_d_bias(0u, vec4f(sums[1]));
}
