// An (N, K) weight in any format, a run of columns at a time. A file in decoders/ supplies:
//
//   open_decoder(thread)                   called once, by every thread
//   row_at(n) -> Row                       what a row's runs share
//   columns_at(k) -> Columns               what the rows share of the run that starts at k
//   fetch(row, k) -> Stored                a run as it lies in memory
//   decoded(row, columns, stored) -> Run   its weights
//   weighted(row, columns, stored, x)      their dot product with x, for a run inside one block and one row

#include "primitives/operands"
#include "decoders/" + decoder

const QUADS = ${quads}u;
const RUN = 4u * QUADS;
alias Run = array<vec4f, QUADS>;

// Which matrix a workgroup has, counted through all batches, and the batch that it is in.
var<private> matrix: u32;
var<private> batch: u32;

// The quad of `y` that is being written.
var<private> here: Spot;

fn spot(j: u32) -> Spot {
  return here;
}

fn dot_runs(a: Run, b: Run) -> f32 {
  var total = dot(a[0], b[0]);
  for (var q = 1u; q < QUADS; q++) {
    for (var i = 0u; i < 4u; i++) {
      total = fma(a[q][i], b[q][i], total);
    }
  }
  return total;
}
