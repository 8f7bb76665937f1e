// RWKV-4's time mix. A thread takes a quad of channels through a sequence.

#include "primitives/sequences"
#include "kernels/time_mix"

const THREADS = ${threads}u;
const AHEAD = ${ahead}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  let tokens = next_part(stretch_of(group));
  let column = 4u * (group % task.shares * THREADS + thread);
  if (tokens.first >= tokens.stop || column >= task.width) {
    return;
  }
  let log_decay = get_log_decay(token_spot(0u, 0u, 0u, column));
  let w = unless_nan(log_decay, clamped(log_decay, 1e30));
  let u = get_first(token_spot(0u, 0u, 0u, column));
  num = get_state(state_spot(tokens.slot, 0u, 0u, column));
  den = get_state(state_spot(tokens.slot, 0u, 1u, column));
  peak = get_state(state_spot(tokens.slot, 0u, 2u, column));

  for (var token = tokens.first; token < tokens.stop; token += AHEAD) {
    var held: array<array<vec4f, 3>, AHEAD>;
    for (var t = 0u; t < AHEAD; t++) {
      let at = token_spot(0u, min(token + t, tokens.stop - 1u), 0u, column);
      held[t] = array(get_r(at), get_k(at), get_v(at));
    }
    for (var t = 0u; t < AHEAD; t++) {
      if (token + t < tokens.stop) {
        set_y(token_spot(0u, token + t, 0u, column), time_mix_v4(held[t][0], held[t][1], held[t][2], w, u));
      }
    }
  }

  set_state(state_spot(tokens.slot, 0u, 0u, column), num + num * expm1(rest));
  set_state(state_spot(tokens.slot, 0u, 1u, column), den + den * expm1(rest));
  set_state(state_spot(tokens.slot, 0u, 2u, column), peak);
}
