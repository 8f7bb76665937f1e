// An (N, K) weight in any format, a vector of columns at a time. Each format in kernels/dequant.wgsl supplies:
//
//   open_decoder(thread)                   called once, by every thread
//   row_at(n) -> Row                       what a row's vectors share
//   columns_at(k) -> Columns               what the rows share of the vector that starts at k
//   fetch(row, k) -> Stored                a vector as it lies in memory
//   decoded(row, columns, stored) -> Vec   its weights
//   weighted(row, columns, stored, x)      their dot product with x, for a vector inside one block and one row

#include "primitives/operands"
#include "kernels/dequant"

const QUADS = ${quads}u;
const VEC = 4u * QUADS;
alias Vec = array<vec4f, QUADS>;

// Which matrix a workgroup has, counted through all batches, and the batch that it is in.
var<private> matrix: u32;
var<private> batch: u32;

// The quad of `y` that is being written.
var<private> here: Spot;

fn spot(j: u32) -> Spot {
  return here;
}

fn dot_vecs(a: Vec, b: Vec) -> f32 {
  var total = dot(a[0], b[0]);
  for (var q = 1u; q < QUADS; q++) {
    for (var i = 0u; i < 4u; i++) {
      total = fma(a[q][i], b[q][i], total);
    }
  }
  return total;
}
