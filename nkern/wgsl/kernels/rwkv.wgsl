// The fused steps of `nkern.ops.recurrence.fused`.

#include "kernels/activation"

const LEAST_LOG_DECAY = -0.6065306597126334; // -exp(-0.5)
const LEAST_SQUARES = 1e-24;

#for x in present
fn get_${x.name}(index: u32, j: u32) -> vec4f {
  return widen_${x.dtype}(read_${x.name}(spot(j), index * task.${x.name}.pitch));
}

fn set_${x.name}(index: u32, j: u32, v: vec4f) {
  write_at_${x.name}(spot(j), index * task.${x.name}.pitch, narrow_${x.dtype}(v));
}
#end

fn squashed(x: vec4f) -> vec4f {
  return unless_nan(x, sigmoid(x));
}

fn share(index: u32, j: u32) -> vec4f {
  return squashed(get_adapted(index, j) + get_parameters(index, j));
}

fn negative_exp(j: u32) {
  let x = load_x(j);
  store_y(j, unless_nan(x, -exp(x)));
}

fn v7_activations(j: u32) {
  let v = load_x(j);
  let w = get_x(1u, j);
  let a = get_x(2u, j);
  let g = squashed(get_x(3u, j));
  set_y(0u, j, v);
  set_y(1u, j, unless_nan(w, tanh(w)));
  set_y(2u, j, a);
  set_y(3u, j, g);
}

fn v7_inputs() {
  var k: Tile;
  var squares = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    k[j] = get_rkv(1u, j);
    let key = inside(j, k[j] * get_parameters(3u, j), 0.0);
    squares += key * key;
  }
  let total = vec4f(row_sum(0u, squares));
  let scale = norm_scale(select(total, max(total, vec4f(LEAST_SQUARES)), is_finite(total)).x);
  for (var j = 0u; j < QUADS; j++) {
    let v = get_rkv(2u, j);
    let rate = share(2u, j);
    let unit = k[j] * get_parameters(3u, j) * scale;
    set_kvab(0u, j, k[j] * (1.0 + (rate - 1.0) * get_parameters(4u, j)));
    set_kvab(1u, j, v + (load_first_v(j) - v) * share(0u, j));
    set_kvab(2u, j, -unit);
    set_kvab(3u, j, unit * rate);
    store_log_decay(j, LEAST_LOG_DECAY * share(1u, j));
  }
}

fn v7_output() {
  var x: Tile;
  var total = vec4f();
  var products = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    x[j] = inside(j, load_x(j), 0.0);
    total += x[j];
    products += inside(j, load_r(j) * load_kvab(j) * get_parameters(2u, j), 0.0);
  }
  let sums = row_sums(0u, 2u, total, products, vec4f(), vec4f());
  var squares = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    x[j] = inside(j, opt_barrier(x[j] - sums[0] * task.reciprocal), 0.0);
    squares += x[j] * x[j];
  }
  let scale = norm_scale(row_mean(1u, squares) + task.eps);
  for (var j = 0u; j < QUADS; j++) {
    let normed = x[j] * scale * load_parameters(j) + get_parameters(1u, j);
    store_y(j, (normed + sums[1] * get_kvab(1u, j)) * load_gate(j));
  }
}
