// Applies the mask, which has its keys along the extra axis, to the scores of four pairs of a row and a key.

fn masked(scores: vec4f, sequence: Sequence, head: u32, rows: vec4u, keys: vec4u) -> vec4f {
  #if specs["mask"].dtype
  var entries: Bits;
  for (var i = 0u; i < 4u; i++) {
    entries.low[i] = read_mask(Spot(place_of_row(sequence, head, rows[i]), 0u, 1u), keys[i] * task.mask.pitch).low.x;
  }
  #if specs["mask"].dtype == "uint8"
  return select(vec4f(HIDDEN), scores, entries.low > vec4u());
  #else
  var sums = with_floor(scores + widen_${specs["mask"].dtype}(entries));
  #if specs["shift"].dtype
  sums = select(with_floor(sums - with_floor(numbers_of_shift(sequence, head, rows, 0u))), sums, sums == vec4f(HIDDEN));
  #end
  return sums;
  #end
  #else
  return scores;
  #end
}
