// Activations, their gradients given the result's `g`, and the kernels that apply them.

// Beyond this every curve here is flat or straight. Stopping at it keeps infinity from meeting a zero.
const FAR = 1000.0;
const CUBIC = 0.044715;
const GELU_GAIN = 1.5957691216057308; // 2 * sqrt(2 / pi)
const NORMAL_PEAK = 0.3989422804014327; // 1 / sqrt(2 * pi)
const ZERO = vec4f(0.0);
const ONE = vec4f(1.0);

fn activate(j: u32) {
  store_y(j, curve(load_x(j)));
}

fn activate_bwd(j: u32) {
  store_d_x(j, gradient(load_x(j), load_grad(j)));
}

fn gate(j: u32) {
  store_y(j, curve(load_a(j)) * load_b(j));
}

fn gate_bwd(j: u32) {
  let g = load_grad(j);
  let x = load_a(j);
  let activated = curve(x);
  store_d_a(j, gradient(x, g * load_b(j)));
  store_d_b(j, g * activated);
  store_y(j, activated * load_b(j));
}

// NaN is passed on here, so the formulas below may lose it.
fn curve(x: vec4f) -> vec4f {
  return unless_nan(x, ${activation}(x));
}

fn gradient(x: vec4f, g: vec4f) -> vec4f {
  return unless_nan(x, ${activation}_grad(x, g));
}

// A factor of 0 makes the curve flat, and nothing gets through that: no infinity, and no NaN.
fn scaled(x: vec4f, factor: f32) -> vec4f {
  return bitcast<vec4f>(select(bitcast<vec4u>(x * factor), vec4u(), factor == 0.0));
}

// `x * sigmoid(u)`, where `u` has the sign of `x`.
fn damped(x: vec4f, u: vec4f) -> vec4f {
  return at_least_minus(x, FAR) * sigmoid(u);
}

fn relu(x: vec4f) -> vec4f {
  return relu_grad(x, x);
}

fn relu_grad(x: vec4f, g: vec4f) -> vec4f {
  return bitcast<vec4f>(select(vec4u(), bitcast<vec4u>(g), is_positive(x)));
}

fn sigmoid(x: vec4f) -> vec4f {
  let e = decay(x);
  return select(e, ONE, is_positive(x)) / (1.0 + e);
}

fn sigmoid_grad(x: vec4f, g: vec4f) -> vec4f {
  let e = decay(x);
  return g * opt_barrier(e / ((1.0 + e) * (1.0 + e)));
}

// The built-in one is coarse near 0, and NaN far from it on some drivers.
fn tanh(x: vec4f) -> vec4f {
  let e = expm1(2.0 * clamped(x, 20.0));
  return e / (e + 2.0);
}

fn tanh_grad(x: vec4f, g: vec4f) -> vec4f {
  return 4.0 * sigmoid_grad(2.0 * x, g);
}

fn silu(x: vec4f) -> vec4f {
  return damped(x, x);
}

fn silu_grad(x: vec4f, g: vec4f) -> vec4f {
  let s = sigmoid(x);
  return g * (s + clamped(x, FAR) * s * (1.0 - s));
}

fn squared_relu(x: vec4f) -> vec4f {
  return relu(x) * relu(x);
}

fn squared_relu_grad(x: vec4f, g: vec4f) -> vec4f {
  return relu_grad(x, 2.0 * x * g);
}

fn gelu(x: vec4f) -> vec4f {
  let a = size_within(x, FAR);
  return relu(x) - a * normal_tail(a);
}

fn gelu_grad(x: vec4f, g: vec4f) -> vec4f {
  let a = size_within(x, FAR);
  let below = normal_tail(a) - a * NORMAL_PEAK * exp(-0.5 * a * a);
  return g * select(below, 1.0 - below, is_positive(x));
}

fn gelu_tanh(x: vec4f) -> vec4f {
  return damped(x, x * (GELU_GAIN + GELU_GAIN * CUBIC * x * x));
}

fn gelu_tanh_grad(far: vec4f, g: vec4f) -> vec4f {
  let x = clamped(far, FAR);
  let s = sigmoid(x * (GELU_GAIN + GELU_GAIN * CUBIC * x * x));
  return g * (s + x * s * (1.0 - s) * (GELU_GAIN + 3.0 * GELU_GAIN * CUBIC * x * x));
}

fn leaky_relu(x: vec4f) -> vec4f {
  return leaky_relu_grad(x, x);
}

fn leaky_relu_grad(x: vec4f, g: vec4f) -> vec4f {
  return select(g, scaled(g, task.parameter), is_negative(x));
}

fn elu(x: vec4f) -> vec4f {
  return select(task.parameter * expm1(x), x, is_positive(x));
}

fn elu_grad(x: vec4f, g: vec4f) -> vec4f {
  return select(scaled(g, task.parameter) * decay(x), g, is_positive(x));
}

fn softplus(x: vec4f) -> vec4f {
  return relu(x) + log1p_near_zero(decay(x));
}

fn softplus_grad(x: vec4f, g: vec4f) -> vec4f {
  return g * sigmoid(x);
}
