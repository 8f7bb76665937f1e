// Rotary embeddings.

fn turn(j: u32, c: vec4f, s: vec4f) {
  let x = load_pairs_x(j);
  store_pairs_y(j, x.a * c - x.b * (task.sign * s), x.a * (task.sign * s) + x.b * c);
}

fn rope(j: u32) {
  #if specs["positions"].dtype
  // Only a band of large tables is bound, as in `take`.
  let row = bits_of_positions(j);
  let entry = row.low.x - task.first_entry;
  if (row.high.x != 0u || row.low.x >= task.entries) {
    turn(j, vec4f(not_a_number()), vec4f());
  } else if (entry < task.cos.extra_size) {
    let c = widen_${specs["cos"].dtype}(read_cos(spot(j), entry * task.cos.pitch));
    turn(j, c, widen_${specs["sin"].dtype}(read_sin(spot(j), entry * task.sin.pitch)));
  }
  #else
  turn(j, load_cos(j), load_sin(j));
  #end
}
