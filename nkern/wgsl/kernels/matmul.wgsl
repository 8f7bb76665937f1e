// The end of a matmul that was left as partial sums.

#include "kernels/movement"
#include "primitives/epilogue"

fn finish(j: u32) {
  epilogue(j, summed(j));
}
