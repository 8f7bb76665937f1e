// How decoding cuts a sequence's keys into splits, and where each split leaves its part of a row: a quad that starts
// with its peak and its mass, and then its sums.

const BLOCK = 64u;

// The range of keys that a sequence sees, and in z how many go to each split.
fn splits_of(sequence: Sequence) -> vec3u {
  let first = keys_seen(sequence, 0u).x;
  let stop = keys_seen(sequence, sequence.queries * task.group - 1u).y;
  return vec3u(first, stop, max((stop - first + task.splits * BLOCK - 1u) / (task.splits * BLOCK) * BLOCK, BLOCK));
}

fn partial_at(number: u32, head: u32, row: u32, split: u32, column: u32) -> Spot {
  return Spot(Place(vec4u(((number * task.kv_heads + head) * task.few_rows + row) * task.splits + split, 0u, 0u, 0u)), column, 4u);
}
