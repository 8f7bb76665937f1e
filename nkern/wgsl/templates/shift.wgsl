// Mixes each token with the one before, a quad to a thread.
// Only the thread that has a sequence's first token reads its slot, so that thread can update it too.

#include "primitives/tokens"
#include "kernels/shift"

const MIXES = ${mixes}u;

fn at_token(token: u32, column: u32) {
  let mark = mark_of(token);
  let x = get_x(token_spot(0u, token, 0u, column));
  var mixes: array<vec4f, MIXES>;
  for (var g = 0u; g < MIXES; g++) {
    mixes[g] = get_mix(token_spot(g, token, 0u, column));
  }

  var previous: vec4f;
  let slot = mark.x - task.first_slot;
  if (mark.y == 0u) {
    previous = get_previous(token_spot(0u, token + task.lead - 1u, 0u, column));
  } else if (slot < task.slots) {
    let entry = state_spot(slot, 0u, 0u, column);
    previous = get_state(entry);
    #if specs["state"].written
    set_state(entry, get_x(token_spot(0u, token + mark.y - 1u, 0u, column)));
    #end
  } else {
    return;
  }

  for (var g = 0u; g < MIXES; g++) {
    set_y(token_spot(g, token, 0u, column), token_shift(x, previous, mixes[g]));
  }
}
