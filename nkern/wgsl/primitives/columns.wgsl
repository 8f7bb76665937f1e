// Reductions down the extra axis of `x`. A workgroup has `task.across` quads, and its threads share out their entries.

// Loads that a thread starts before it waits for any.
const IN_FLIGHT = ${in_flight}u;

var<workgroup> shares: array<vec4f, THREADS>;

fn first_entry() -> u32 {
  return thread >> countTrailingZeros(task.across);
}

fn entry_step() -> u32 {
  return THREADS >> countTrailingZeros(task.across);
}

fn entry_of_x(j: u32, entry: u32) -> vec4f {
  return widen_${specs["x"].dtype}(read_x(spot(j), entry * task.x.pitch));
}

// Every thread must come here. The first that has a quad gets its result, and the others then store nothing.
fn column_reduce(j: u32, own: vec4f, greatest: bool) -> vec4f {
  var total = own;
  for (var half = THREADS / 2u; half >= task.across; half /= 2u) {
    if (thread - half < half) {
      shares[thread] = total;
    }
    workgroupBarrier();
    if (thread < half) {
      total = select(total + shares[thread + half], max(total, shares[thread + half]), greatest);
    }
  }
  spots[j].count = select(0u, spots[j].count, thread < task.across);
  return total;
}
