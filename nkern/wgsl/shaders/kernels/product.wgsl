// The end of a product that was left as partial sums.

#include "kernels/movement"
#include "primitives/epilogue"

fn finish(j: u32) {
  epilogue(j, folded(j));
}
