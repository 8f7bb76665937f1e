// Arithmetic on pairs of arrays.

fn add(j: u32) {
  store_y(j, load_a(j) + load_b_or(j, task.number));
}

fn mul(j: u32) {
  store_y(j, load_a(j) * load_b_or(j, task.number));
}

fn blend(j: u32) {
  store_y(j, task.alpha * load_a(j) + task.beta * load_b(j));
}
