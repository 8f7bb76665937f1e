// What becomes of a matmul's sums.

#include "kernels/activation"

fn epilogue(j: u32, sums: vec4f) {
  store_y(j, ${"curve" if activation else ""}(sums + load_bias_or(j, -0.0)) + load_residual_or(j, -0.0));
}
