// Sampling without a sort. Every sum is taken in a fixed order.

var<private> peak: f32;
var<workgroup> span_masses: array<f32, THREADS>;

// Sets `peak`, and gives the first token that has it.
fn find_peak() -> u32 {
  var best = vec4f(-HIGHEST);
  var columns = vec4u(4u * thread);
  for (var first = 4u * thread; first < task.width; first += AHEAD * SWEEP) {
    let x = fetch(first, SWEEP);
    for (var j = 0u; j < AHEAD; j++) {
      columns = select(columns, vec4u(first + j * SWEEP), x[j] > best);
      best = max(best, x[j]);
    }
  }
  peak = greatest_of(best);
  return u32(-greatest_of(-vec4f(select(vec4u(task.width), columns + COMPONENTS, best >= vec4f(peak)))));
}

fn greatest_of(own: vec4f) -> f32 {
  return group_reduce(vec4f(quad_max(own)), 1u, true).x;
}

fn masses(x: vec4f) -> vec4f {
  let gap = opt_barrier(x - peak);
  return select(vec4f(), decay(gap * task.coldness), x > vec4f(-HIGHEST));
}

// Integers in the order of the logits, with one for both zeros.
fn ranks(x: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(x);
  return select(bits | vec4u(0x80000000u), ~bits, bits > vec4u(0x80000000u));
}

// The greatest rank such that the tokens from it up number `top_k`, if it `counts`; or else make `top_p` of those from
// `lowest` up. A pass finds a hexadecimal digit.
fn least_kept(lowest: u32, counts: bool) -> u32 {
  var least = 0u;
  var wanted = 0.0;
  for (var digit = 0u; digit != ${digits}u; digit++) {
    let unit = 0x10000000u >> (4u * digit);
    var above = array<vec4f, 4>();
    for (var first = 4u * thread; first < task.width; first += AHEAD * SWEEP) {
      let x = fetch(first, SWEEP);
      for (var j = 0u; j < AHEAD; j++) {
        let rank = ranks(x[j]);
        if (any(rank >= vec4u(least))) {
          let mass = select(vec4f(), select(masses(x[j]), vec4f(1.0), counts), rank >= vec4u(lowest));
          for (var c = 0u; c < 4u; c++) {
            let candidates = least + (4u * c + COMPONENTS) * unit;
            for (var i = 0u; i < 4u; i++) {
              above[c] += select(vec4f(), vec4f(mass[i]), vec4u(rank[i]) >= candidates);
            }
          }
        }
      }
    }
    var enough = 0u;
    for (var c = 0u; c != 4u; c++) {
      let totals = group_reduce(above[0], 4u, false);
      above = array(above[1], above[2], above[3], totals);
      if (digit + c == 0u) {
        wanted = select(task.top_p * totals.x, task.top_k, counts);
      }
      enough += dot(vec4u((totals >= vec4f(wanted)) & (totals > vec4f())), vec4u(1u));
    }
    least += (max(enough, 1u) - 1u) * unit;
  }
  return max(least, lowest);
}

fn kept_mass(start: u32, stop: u32, least: u32) -> f32 {
  var total = vec4f();
  for (var first = start / 4u * 4u; first < stop; first += 4u * AHEAD) {
    let x = fetch(first, 4u);
    for (var j = 0u; j < AHEAD; j++) {
      let columns = first + 4u * j + COMPONENTS;
      let kept = (columns >= vec4u(start)) & (columns < vec4u(stop)) & (ranks(x[j]) >= vec4u(least));
      let mass = masses(x[j]);
      total += select(vec4f(), mass, kept & (mass >= vec4f(task.min_p)));
    }
  }
  return quad_sum(total);
}

// The threads weigh a span of tokens each. The span where the running sum passes the goal is then shared out again.
fn draw(least: u32, share: f32) -> u32 {
  var start = 0u;
  var stop = task.width;
  var goal = share;
  var span = task.width;
  while (span > 1u) {
    let whole_row = span == task.width;
    span = (span + THREADS - 1u) / THREADS;
    let own = start + thread * span;
    let mass = kept_mass(own, min(own + span, stop), least);
    let total = group_reduce(vec4f(mass), 1u, false).x;
    goal *= select(1.0, total, whole_row);
    span_masses[thread] = mass;
    workgroupBarrier();
    var chosen = 0u;
    var before = 0.0;
    var running = 0.0;
    for (var other = 0u; other != THREADS; other++) {
      let weight = span_masses[other];
      if (weight > 0.0 && (running == 0.0 || running <= goal)) {
        chosen = other;
        before = running;
      }
      running += weight;
    }
    workgroupBarrier();
    goal -= before;
    start += chosen * span;
    stop = min(start + span, stop);
  }
  return start;
}
