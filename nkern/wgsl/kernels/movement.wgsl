// Copies, row look-ups, and sums along a row or down a few.

// Elements of the kernel's source as elements of `y`.
fn converted(bits: Bits) -> Bits {
  #for source in [specs.get("table") or specs["x"]]
  #if source.dtype == specs["y"].dtype or ("int" in source.dtype and "int" in specs["y"].dtype)
  return bits;
  #elif "int" in source.dtype
  return narrow_${specs["y"].dtype}(from_integer(bits, ${"true" if specs["y"].bits == 16 else "false"}));
  #else
  return narrow_${specs["y"].dtype}(widen_${source.dtype}(bits));
  #end
  #end
}

fn copy(j: u32) {
  write_y(spot(j), converted(bits_of_x(j)));
}

// Only a band of a large table is bound: `extra_size` of its `entries` rows, from `first_entry`.
fn take_codes(j: u32) {
  let entry = bits_of_indices(j).low.x - task.first_entry;
  if (entry < task.table.extra_size) {
    write_y(spot(j), converted(read_table(spot(j), entry * task.table.pitch)));
  }
}

fn take(j: u32) {
  let index = bits_of_indices(j);
  if (index.high.x != 0u || index.low.x >= task.entries) {
    store_y(j, vec4f(not_a_number()));
  } else {
    take_codes(j);
  }
}

fn row_total() {
  var terms = vec4f();
  for (var j = 0u; j < QUADS; j++) {
    terms += inside(j, load_x(j), 0.0);
  }
  store_y(0u, vec4f(row_sum(0u, terms)));
}

fn summed(j: u32) -> vec4f {
  var total = vec4f();
  for (var first = first_entry(); first < task.x.extra_size; first += IN_FLIGHT * entry_step()) {
    for (var i = 0u; i < IN_FLIGHT; i++) {
      let entry = first + i * entry_step();
      total += select(vec4f(), entry_of_x(j, min(entry, task.x.extra_size - 1u)), entry < task.x.extra_size);
    }
  }
  return column_reduce(j, total, false);
}

fn column_sums(j: u32) {
  store_y(j, summed(j));
}
