// Cross-entropy and its gradient. A thread reads its quads before it stores to them, so it can run in place.

#include "kernels/activation"

fn count_label(j: u32) {
  let label = bits_of_labels(j);
  let ignored = sign_extended(vec4u(task.ignore_index));
  store_counted(j, vec4f((label.low != ignored.low) | (label.high != ignored.high)));
}

fn mean(j: u32) {
  let count = load_count(j);
  store_y(j, select(vec4f(not_a_number()), load_total(j) / max(count, ONE), count > ZERO));
}

fn rescale(j: u32) {
  store_y(j, load_x(j) * (load_grad(j) / max(load_count_or(j, 1.0), ONE)));
}

fn cross_entropy() {
  let index = bits_of_labels(0u);
  let label = index.low.x;
  let is_counted = load_counted(0u).x > 0.0;
  var z: Tile;
  var ends = NO_EXTREMES;
  for (var j = 0u; j < QUADS; j++) {
    z[j] = capped(load_logits(j));
    ends = with_terms(ends, inside(j, z[j], -HIGHEST));
  }
  var picked = vec4f();
  if (may_hold(label)) {
    for (var j = 0u; j < QUADS; j++) {
      picked += select(ZERO, z[j], is_at(j, label));
    }
  }
  var shares = vec4f();
  if (is_counted & (task.smoothing > 0.0)) {
    for (var j = 0u; j < QUADS; j++) {
      shares += inside(j, z[j] * task.reciprocal, 0.0);
    }
  }
  let own_peak = quad_max(peaks_of(ends));
  var masses = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    masses += inside(j, mass_of(z[j], own_peak), 0.0);
  }
  let totals = row_mass(0u, own_peak, masses, picked, shares);
  let peak = totals.x;
  let mass = totals.y;
  let is_valid = (index.high.x == 0u) & (label < task.all_columns);
  let log_mass = select(not_a_number(), if_peaked(peak, mass, precise_log(mass)), is_valid);
  let lse = peak + log_mass;
  let above = opt_barrier(peak - totals);
  let gap = select(above.z, (1.0 - task.smoothing) * above.z + task.smoothing * above.w, task.smoothing > 0.0);
  store_loss(0u, if_counted(is_counted, vec4f(gap + log_mass + opt_barrier(vec4f(task.z_loss * lse)).x * lse)));

  let weight = load_grad_or(0u, 1.0).x / max(load_count_or(0u, 1.0).x, 1.0);
  let share = weight * (1.0 + 2.0 * task.z_loss * lse) / mass;
  let floor = weight * task.smoothing * task.reciprocal;
  for (var j = 0u; j < QUADS; j++) {
    var hit = vec4f();
    if (may_hold(label)) {
      hit = select(ZERO, vec4f(weight * (1.0 - task.smoothing)), is_at(j, label));
    }
    // Not from `z`, which would have to be held beside the logits while the row is reduced.
    let x = load_logits(j);
    store_d_logits(j, if_counted(is_counted, capped_grad(x, mass_of(capped(x), peak) * share - floor - hit)));
  }
}

fn if_counted(is_counted: bool, v: vec4f) -> vec4f {
  return bitcast<vec4f>(select(vec4u(), bitcast<vec4u>(v), is_counted));
}

fn capped(x: vec4f) -> vec4f {
  #if "softcap" in numbers
  let z = unless_nan(x, opt_barrier(task.softcap * tanh(x * (1.0 / task.softcap))));
  return bitcast<vec4f>(select(bitcast<vec4u>(z), NEGATIVE_INFINITY_BITS, bitcast<vec4u>(x) == NEGATIVE_INFINITY_BITS));
  #else
  return x;
  #end
}

// From the logit itself: near the cap, `1 - tanh**2` would cancel.
fn capped_grad(x: vec4f, g: vec4f) -> vec4f {
  #if "softcap" in numbers
  return tanh_grad(x * (1.0 / task.softcap), g);
  #else
  return g;
  #end
}
