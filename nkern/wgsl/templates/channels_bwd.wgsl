// The gradients of RWKV-4's time mix. A thread takes a quad of channels along a sequence to leave checkpoints, and in
// another dispatch backwards. On the way back, a checkpoint that has been used takes the gradient that passed it.

#include "primitives/sequences"
#include "primitives/stacks"
#include "kernels/time_mix"

const THREADS = ${threads}u;

var<private> column: u32;

fn sums() -> array<vec4f, 4> {
  return array(num, den, peak, rest);
}

fn restore(kept: array<vec4f, 4>) {
  num = kept[0];
  den = kept[1];
  peak = kept[2];
  rest = kept[3];
}

fn checkpoint(chunk: u32) -> array<vec4f, 4> {
  var kept: array<vec4f, 4>;
  for (var i = 0u; i < 4u; i++) {
    kept[i] = get_checkpoints(state_spot(chunk, 0u, i, column));
  }
  return kept;
}

fn keep(chunk: u32, kept: array<vec4f, 4>) {
  for (var i = 0u; i < 4u; i++) {
    set_checkpoints(state_spot(chunk, 0u, i, column), kept[i]);
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  let whole = stretch_of(group);
  let tokens = next_part(whole);
  column = 4u * (group % task.shares * THREADS + thread);
  if (tokens.first >= tokens.stop || column >= task.width) {
    return;
  }
  let log_decay = input_log_decay(0u, 0u, column);
  let w = unless_nan(log_decay, clamped(log_decay, 1e30));
  let base = first_chunk(task.first_sequence + group / task.shares, whole.first) + task.done / CHECKPOINT;
  let chunks = (tokens.stop - tokens.first + CHECKPOINT - 1u) / CHECKPOINT;

  #if not backwards
  if (task.done == 0u) {
    var kept: array<vec4f, 4>;
    for (var i = 0u; i < 3u; i++) {
      kept[i] = get_state(spot_in(vec4u(3u * tokens.slot + i, tokens.slot, tokens.slot, 0u), column));
    }
    keep(base, kept);
  }
  restore(checkpoint(base));
  for (var token = tokens.first; token < tokens.stop; token += 1u) {
    state_v4(input_k(token, 0u, column), input_v(token, 0u, column), w);
    let done = token + 1u - tokens.first;
    if (done % CHECKPOINT == 0u && token + 1u < whole.stop) {
      keep(base + done / CHECKPOINT, sums());
    }
  }
  #else
  let u = input_first(0u, 0u, column);
  if (tokens.stop < whole.stop) {
    let passed = checkpoint(base + chunks);
    d_num = passed[0];
    d_den = passed[1];
  }
  for (var left = chunks; left != 0u; left--) {
    let first = tokens.first + (left - 1u) * CHECKPOINT;
    let count = min(tokens.stop - first, CHECKPOINT);
    var history: array<array<vec4f, 4>, CHECKPOINT>;
    restore(checkpoint(base + left - 1u));
    for (var t = 0u; t != count; t++) {
      history[t] = sums();
      state_v4(input_k(first + t, 0u, column), input_v(first + t, 0u, column), w);
    }
    for (var t = count; t != 0u; t--) {
      let token = first + t - 1u;
      let r = input_r(token, 0u, column);
      restore(history[t - 1u]);
      let found = gradients_v4(input_grad(token, 0u, column), r, input_k(token, 0u, column), input_v(token, 0u, column), w, u);
      #for name in staged[:-1]
      gradient_${name}(token, 0u, column, found[${staged.index(name)}]);
      #end
    }
  }
  keep(base, array(d_num, d_den, vec4f(), vec4f()));
  #end
}
