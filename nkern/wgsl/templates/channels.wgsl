// RWKV-4's time mix. A thread takes a quad of channels through a sequence.

#include "primitives/sequences"
#include "kernels/activation"

const THREADS = ${threads}u;
const AHEAD = ${ahead}u;

// The past is `num` and `den`, each times e^(peak + rest). `rest` is what rounding took from `peak`, without which
// a small decay would be lost beside a large key.
var<private> num: vec4f;
var<private> den: vec4f;
var<private> peak: vec4f;
var<private> rest: vec4f;

// `num` and `den` with `v` added, if the past outweighs it by e^lead. The greater of the two weights is 1.
fn merged(lead: vec4f, v: vec4f) -> array<vec4f, 2> {
  let lesser = unless_nan(lead, decay(lead));
  let past = select(lesser, vec4f(1.0), is_positive(lead));
  let now = select(vec4f(1.0), lesser, is_positive(lead));
  return array(past * num + now * v, past * den + now);
}

fn time_mix_v4(r: vec4f, k: vec4f, v: vec4f, w: vec4f, u: vec4f) -> vec4f {
  let gap = opt_barrier(peak - k);
  let mean = merged(opt_barrier(gap - u) + rest, v);

  let fall = opt_barrier(rest + w);
  let lead = gap + fall;
  let next = merged(lead, v);
  let decayed = opt_barrier(peak + fall);
  let lost = opt_barrier(peak - decayed) + fall;
  num = next[0];
  den = next[1];
  rest = select(vec4f(), lost, is_positive(lead) & (abs(lost) < vec4f(1.0)));
  peak = unless_nan(lead, select(k, decayed, is_positive(lead)));
  return curve(r) * (mean[0] / mean[1]);
}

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
