// Activations, their derivatives, and the kernels that apply them.

// Beyond this every curve here is flat or straight. Stopping at it keeps infinity from meeting a zero.
const FAR = vec4f(1000.0);
const CUBIC = 0.044715;
const GELU_GAIN = 1.5957691216057308; // 2 * sqrt(2 / pi)
const NORMAL_PEAK = 0.3989422804014327; // 1 / sqrt(2 * pi)
const ZERO = vec4f(0.0);
const ONE = vec4f(1.0);

fn activate(j: u32) {
  store_y(j, curve(load_x(j)));
}

fn activate_bwd(j: u32) {
  store_d_x(j, load_grad(j) * slope(load_x(j)));
}

fn gate(j: u32) {
  store_y(j, curve(load_a(j)) * load_b(j));
}

fn gate_bwd(j: u32) {
  let g = load_grad(j);
  let x = load_a(j);
  store_d_a(j, g * settled(load_b(j) * slope(x)));
  store_d_b(j, g * curve(x));
}

// NaN is passed on here, so the formulas below may lose it, as `min`, `max` and `exp` do on some drivers.
fn curve(x: vec4f) -> vec4f {
  return unless_nan(x, ${activation}(x));
}

fn slope(x: vec4f) -> vec4f {
  return unless_nan(x, ${activation}_slope(x));
}

fn near(x: vec4f) -> vec4f {
  return clamp(x, -FAR, FAR);
}

fn relu(x: vec4f) -> vec4f {
  return max(x, ZERO);
}

fn relu_slope(x: vec4f) -> vec4f {
  return select(ZERO, ONE, x > ZERO);
}

fn sigmoid(x: vec4f) -> vec4f {
  return 1.0 / (1.0 + exp(-x));
}

fn sigmoid_slope(x: vec4f) -> vec4f {
  let e = exp(-abs(x));
  return e / ((1.0 + e) * (1.0 + e));
}

// The built-in one is coarse near 0, and NaN far from it on some drivers.
fn tanh(x: vec4f) -> vec4f {
  let e = expm1(2.0 * min(x, vec4f(20.0)));
  return e / (e + 2.0);
}

fn tanh_slope(x: vec4f) -> vec4f {
  return 4.0 * sigmoid_slope(2.0 * x);
}

fn silu(x: vec4f) -> vec4f {
  return max(x, -FAR) / (1.0 + exp(-x));
}

fn silu_slope(x: vec4f) -> vec4f {
  let s = sigmoid(x);
  return s + near(x) * s * (1.0 - s);
}

fn squared_relu(x: vec4f) -> vec4f {
  return relu(x) * relu(x);
}

fn squared_relu_slope(x: vec4f) -> vec4f {
  return 2.0 * relu(x);
}

fn gelu(x: vec4f) -> vec4f {
  let a = min(abs(x), FAR);
  return relu(x) - a * normal_tail(a);
}

fn gelu_slope(x: vec4f) -> vec4f {
  let a = min(abs(x), FAR);
  let below = normal_tail(a) - a * NORMAL_PEAK * exp(-0.5 * a * a);
  return select(below, 1.0 - below, x > ZERO);
}

fn gelu_tanh(x: vec4f) -> vec4f {
  return max(x, -FAR) / (1.0 + exp(x * (-GELU_GAIN - GELU_GAIN * CUBIC * x * x)));
}

fn gelu_tanh_slope(far: vec4f) -> vec4f {
  let x = near(far);
  let s = sigmoid(x * (GELU_GAIN + GELU_GAIN * CUBIC * x * x));
  return s + x * s * (1.0 - s) * (GELU_GAIN + 3.0 * GELU_GAIN * CUBIC * x * x);
}

fn leaky_relu(x: vec4f) -> vec4f {
  return select(x, select(x * task.parameter, ZERO, task.parameter == 0.0), x < ZERO);
}

fn leaky_relu_slope(x: vec4f) -> vec4f {
  return select(ONE, vec4f(task.parameter), x < ZERO);
}

fn elu(x: vec4f) -> vec4f {
  return select(task.parameter * expm1(x), x, x > ZERO);
}

fn elu_slope(x: vec4f) -> vec4f {
  return select(task.parameter * exp(x), ONE, x > ZERO);
}
