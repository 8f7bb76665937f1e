// The inputs and gradients of a time mix by name. A backward pass has more than a shader may bind, so it copies those
// that are `stacked` into one array, and their gradients out of another.

#for name in staged
fn input_${name}(token: u32, head: u32, column: u32) -> vec4f {
  #if name in stacked
  return get_stack(token_spot(${stacked.index(name)}u, token, head, column));
  #else
  return get_${name}(token_spot(0u, token, head, column));
  #end
}

fn gradient_${name}(token: u32, head: u32, column: u32, value: vec4f) {
  #if name in stacked
  set_d_stack(token_spot(${stacked.index(name)}u, token, head, column), value);
  #else
  set_d_${name}(token_spot(0u, token, head, column), value);
  #end
}
#end

#if "checkpoints" in specs
const CHECKPOINT = ${checkpoint}u;

// The number of the first chunk of a sequence that starts at this token: see `VarlenBatch.chunks`.
fn first_chunk(sequence: u32, start: u32) -> u32 {
  return ${"start / CHECKPOINT + sequence" if packed else "sequence * ((task.length + CHECKPOINT - 1u) / CHECKPOINT)"};
}
#end
