// Reductions over a row group: THREADS_PER_ROW of the workgroup's threads. The order is fixed, and so are the result's bits.

const THREADS = ${threads}u;
const THREADS_PER_ROW = ${threads_per_row}u;

// Counted row group by row group, which need not be the workgroup's own order.
var<private> thread: u32;

// One split's share of one pass of one row.
const SHARE_QUADS = ${PASS_BYTES // 16}u;

const CHAINS = ${min(max(threads_per_row // 8, 1), 8)}u;
const CHAIN = ${threads_per_row // min(max(threads_per_row // 8, 1), 8)}u;
// By row group, kind of term and chain. The padding puts the chains in different banks.
var<workgroup> terms: array<array<f32, CHAIN + 1u>, 4u * THREADS / CHAIN>;
var<workgroup> subtotals: array<array<f32, 4u * CHAINS>, THREADS / THREADS_PER_ROW>;

// How terms combine. MASS takes a peak, a sum of `exp(x - peak)`, and two plain sums.
const SUM = 0u;
const MAX = 1u;
const MASS = 2u;

fn quad_sum(v: vec4f) -> f32 {
  return (v.x + v.y) + (v.z + v.w);
}

fn quad_max(v: vec4f) -> f32 {
  return max(max(v.x, v.y), max(v.z, v.w));
}

// Every thread of the workgroup must come here. Each gets its row group's result in the first `kinds` components.
fn group_merge(own: vec4f, kinds: u32, reduction: u32) -> vec4f {
  if (reduction != MASS) {
    return group_reduce(own, kinds, reduction == MAX);
  }
  let peak = group_reduce(own, 1u, true).x;
  return vec4f(peak, group_reduce(below_peak(own, peak).yzwx, 3u, false).xyz);
}

fn below_peak(share: vec4f, peak: f32) -> vec4f {
  return vec4f(peak, share.y * decay(vec4f(share.x - peak)).x, share.zw);
}

fn joined(a: f32, b: f32, greatest: bool) -> f32 {
  return select(a + b, max(a, b), greatest);
}

// `kinds` is a constant. Each barrier keeps the other's array safe for reuse.
fn group_reduce(own: vec4f, kinds: u32, greatest: bool) -> vec4f {
  var total = own;
  #if threads_per_row > 1
  let rank = thread % THREADS_PER_ROW;
  let group = thread / THREADS_PER_ROW % (THREADS / THREADS_PER_ROW);
  for (var kind = 0u; kind < 4u; kind++) {
    if (kind < kinds) {
      terms[(4u * group + kind) * CHAINS + rank / CHAIN][rank % CHAIN] = own[kind];
    }
  }
  workgroupBarrier();
  #for skipped in range(0, 4, threads_per_row)
  if (rank + ${skipped}u < kinds * CHAINS) {
    let job = rank + ${skipped}u;
    var subtotal = terms[4u * group * CHAINS + job][0];
    for (var i = 1u; i < CHAIN; i++) {
      subtotal = joined(subtotal, terms[4u * group * CHAINS + job][i], greatest);
    }
    subtotals[group][job] = subtotal;
  }
  #end
  workgroupBarrier();
  for (var kind = 0u; kind < 4u; kind++) {
    if (kind < kinds) {
      total[kind] = subtotals[group][kind * CHAINS];
      for (var i = 1u; i < CHAINS; i++) {
        total[kind] = joined(total[kind], subtotals[group][kind * CHAINS + i], greatest);
      }
    }
  }
  #end
  return total;
}
