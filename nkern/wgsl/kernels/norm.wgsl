// RMS and layer norm, and their gradients. A thread reads its quads before it stores to them, so it can run in place.

const NONE = vec4f();

fn summed(j: u32) -> vec4f {
  #if "residual" in specs and specs["residual"].dtype
  return rounded_as_residual(load_x(j) + load_residual(j));
  #else
  return load_x(j);
  #end
}

// `summed(j)`, which was `before`. A lone input is held by the template, perhaps in fewer registers.
fn again(j: u32, before: vec4f) -> vec4f {
  return ${"before" if "residual" in specs and specs["residual"].dtype else "load_x(j)"};
}

// The mean, but for its rounding: a large one is off by a `mean_residual` that the next pass measures.
fn rough_mean(v: ptr<function, Tile>) -> f32 {
  var total = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    (*v)[j] = summed(j);
    total += inside(j, (*v)[j], 0.0);
  }
  return opt_barrier(vec4f(row_mean(0u, total))).x;
}

fn scale_of(squares: f32, mean_residual: f32) -> f32 {
  let variance = vec4f(squares - mean_residual * mean_residual);
  return norm_scale(select(variance, max(variance, vec4f()), is_finite(variance)).x + task.eps);
}

fn rms_norm() {
  var v: Tile;
  var squares = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    v[j] = inside(j, summed(j), 0.0);
    squares += v[j] * v[j];
  }
  let scale = norm_scale(row_mean(0u, squares) + task.eps);
  for (var j = 0u; j < QUADS; j++) {
    store_y(j, again(j, v[j]) * scale * (load_weight_or(j, 1.0) + task.weight_offset));
    store_pre_norm(j, v[j]);
  }
}

fn layer_norm() {
  var v: Tile;
  let mean = rough_mean(&v);
  var offsets = vec4f();
  var squares = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let centred = inside(j, opt_barrier(again(j, v[j]) - mean), 0.0);
    offsets += centred;
    squares += centred * centred;
  }
  let means = row_means(1u, 2u, offsets, squares, NONE, NONE);
  let mean_residual = means[0];
  let scale = scale_of(means[1], mean_residual);
  for (var j = 0u; j < QUADS; j++) {
    // To a compiler this is another mean, so it subtracts again and does not keep a second tile.
    let centred = opt_barrier(again(j, v[j]) - opt_barrier(vec4f(mean)));
    store_y(j, (centred - mean_residual) * scale * load_weight_or(j, 1.0) + load_bias_or(j, -0.0));
    store_pre_norm(j, v[j]);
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
  let scale = norm_scale(means[0] + task.eps);
  let mean_dy_xhat = means[1] * scale;
  for (var j = 0u; j < QUADS; j++) {
    let g = load_grad(j);
    let normed = load_x(j) * scale;
    let weighted = g * (load_weight_or(j, 1.0) + task.weight_offset);
    store_d_x(j, (weighted - normed * mean_dy_xhat) * scale + load_grad_pre_norm_or(j, -0.0));
    accumulate_d_weight(j, g * normed);
  }
}

fn layer_norm_bwd() {
  var v: Tile;
  let mean = rough_mean(&v);
  var offsets = vec4f();
  var squares = vec4f();
  var grads = vec4f();
  var products = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let centred = inside(j, opt_barrier(load_x(j) - mean), 0.0);
    let weighted = inside(j, load_grad(j) * load_weight_or(j, 1.0), 0.0);
    offsets += centred;
    squares += centred * centred;
    grads += weighted;
    products += weighted * centred;
  }
  let means = row_means(1u, 4u, offsets, squares, grads, products);
  let mean_residual = means[0];
  let mean_dy = means[2];
  let scale = scale_of(means[1], mean_residual);
  let mean_dy_xhat = (means[3] - mean_residual * mean_dy) * scale;
  for (var j = 0u; j < QUADS; j++) {
    let g = load_grad(j);
    let normed = (opt_barrier(load_x(j) - opt_barrier(vec4f(mean))) - mean_residual) * scale;
    let weighted = g * load_weight_or(j, 1.0);
    store_d_x(j, (weighted - mean_dy - normed * mean_dy_xhat) * scale + load_grad_pre_norm_or(j, -0.0));
    accumulate_d_weight(j, g * normed);
    accumulate_d_bias(j, g);
  }
  store_means(0u, vec4f(mean));
  store_drifts(0u, vec4f(mean_residual));
  store_scales(0u, vec4f(scale));
}

// Group norm's parameter gradients for one channel of one image.
fn channel_sums() {
  var products = vec4f();
  var grads = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    let g = inside(j, load_grad(j), 0.0);
    products += g * inside(j, opt_barrier(load_x(j) - load_means(j)) - load_drifts(j), 0.0);
    grads += g;
  }
  let sums = row_sums(0u, 2u, products, grads, NONE, NONE);
  store_d_weight(0u, sums[0] * load_scales(0u));
  store_d_bias(0u, vec4f(sums[1]));
}
