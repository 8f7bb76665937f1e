// The gradients of a token shift, a quad to a thread.
// A thread finishes the gradient of the token before its own, and a sequence's first that of its last.

#include "primitives/tokens"
#include "kernels/shift"

fn at_token(token: u32, column: u32) {
  let mark = mark_of(token);
  let own = token_spot(0u, token, 0u, column);
  let other = token_spot(0u, token + mark.y - 1u, 0u, column);
  let entry = state_spot(mark.x, 0u, 0u, column);
  var previous = get_x(other);
  if (mark.y > 0u) {
    previous = get_state(entry);
  }
  let found = token_shift_bwd(get_grad(own), get_x(own), previous, get_mix(own));
  var later = found[1];
  if (mark.y > 0u) {
    later = get_d_state(entry);
    set_d_state(entry, found[1]);
  }
  set_d_x(other, token_shift_bwd(get_grad(other), vec4f(), vec4f(), get_mix(other))[0] + later);
  set_d_mix(own, found[2]);
}
