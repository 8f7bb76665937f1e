// What a causal mask or a window leaves, as ranges from x to before y.

fn keys_seen(sequence: Sequence, row: u32) -> vec2u {
  return range_about(row / task.group + sequence.keys - sequence.queries, task.before, task.after, sequence.keys);
}

fn rows_seeing(sequence: Sequence, key: u32) -> vec2u {
  return range_about(key + sequence.queries - sequence.keys, task.after, task.before, sequence.queries) * task.group;
}

// `place` may be negative.
fn range_about(place: u32, before: u32, after: u32, count: u32) -> vec2u {
  return vec2u(clamp(bitcast<vec2i>(vec2u(place - before, place + after + 1u)), vec2i(), vec2i(i32(count))));
}

fn are_within(indices: vec4u, range: vec2u) -> vec4<bool> {
  return indices - range.x < vec4u(range.y - range.x);
}
