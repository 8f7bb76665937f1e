// Copies, row look-ups, and sums along a row or down a few.

// Elements of the kernel's source as elements of `y`.
fn converted(bits: Bits) -> Bits {
  #for source in [forms.get("table") or forms["x"]]
  #if source.dtype == forms["y"].dtype or ("int" in source.dtype and "int" in forms["y"].dtype)
  return bits;
  #elif "int" in source.dtype
  return narrow_${forms["y"].dtype}(from_integer(bits, ${"true" if forms["y"].bits == 16 else "false"}));
  #else
  return narrow_${forms["y"].dtype}(widen_${source.dtype}(bits));
  #end
  #end
}

fn copy(j: u32) {
  write_y(spot(j), converted(bits_of_x(j)));
}

// Only a band of a large table is bound: `depth` of its `entries` rows, from `first_entry`.
fn take(j: u32) {
  let index = bits_of_indices(j);
  let entry = index.low.x - task.first_entry;
  if (index.high.x != 0u || index.low.x >= task.entries) {
    store_y(j, vec4f(not_a_number()));
  } else if (entry < task.table.depth) {
    write_y(spot(j), converted(read_table(spot(j), entry * task.table.pitch)));
  }
}

fn row_total() {
  var terms = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    terms += inside(j, load_x(j), 0.0);
  }
  store_y(0u, vec4f(row_sum(0u, terms)));
}

// Loads that a fold starts before it waits for any.
const IN_FLIGHT = 8u;

fn folded(j: u32) -> vec4f {
  var total = vec4f();
  for (var first = 0u; first < task.x.depth; first += IN_FLIGHT) {
    for (var i = 0u; i < IN_FLIGHT; i++) {
      let entry = min(first + i, task.x.depth - 1u);
      total += select(vec4f(), widen_${present[0].dtype}(read_x(spot(j), entry * task.x.pitch)), entry == first + i);
    }
  }
  return total;
}

fn fold(j: u32) {
  store_y(j, folded(j));
}
