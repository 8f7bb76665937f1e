// Calls `kernel()` with a team of threads on one row, or on one segment of a row too wide for their registers.
// Segments take a launch for each round: round `stage` is noted in `totals`, and those before it are found there.

#include "primitives/operands"
#include "primitives/teams"
#include "kernels/" + kernel.partition(".")[0]

const QUADS = ${quads}u;
const TEAMS = THREADS / LANES;
const LENGTH = 4u * QUADS * LANES;

// A thread's share of a row, in registers.
alias Tile = array<vec4f, QUADS>;

var<private> row: u32;
var<private> place: Place;
var<private> segment: u32;
// Teams beyond the last row still have barriers to keep, so they go through the first row and store nothing.
var<private> live: bool;
// With 1, the row's first quad is short, and the others then start on a word of `paired`.
var<private> lead: u32;

fn readable(j: u32) -> Spot {
  let start = segment * LENGTH + 4u * (j * LANES + thread % LANES);
  // These are inside every row which this shader is used for.
  if (j >= ${int(bool(paired))}u && j + 1u <= ${whole}u) {
    return Spot(place, start - lead, 4u);
  }
  let column = max(start, lead) - lead;
  let within = column < task.width;
  return Spot(place, select(0u, column, within), select(0u, min(task.width, start + 4u - lead) - column, within));
}

fn spot(j: u32) -> Spot {
  let at = readable(j);
  return Spot(at.place, at.column, select(0u, at.count, live || TEAMS == 1u));
}

#for x in present
#if x.name in read_ahead
var<private> ${x.name}_held: array<Bits, QUADS>;
var<private> ${x.name}_next: array<Bits, QUADS>;
#end

fn bits_of_${x.name}(j: u32) -> Bits {
  #if x.name in read_ahead
  return ${x.name}_held[j];
  #else
  return read_${x.name}(readable(j), 0u);
  #end
}
#end

// `v`, with `fill` in the lanes that lie past the row's end.
fn inside(j: u32, v: vec4f, fill: f32) -> vec4f {
  return select(vec4f(fill), v, LANE_NUMBERS < vec4u(readable(j).count));
}

fn row_reduce(turn: u32, own: vec4f, kinds: u32, greatest: bool) -> vec4f {
  #if stage is None
  return team_reduce(own, kinds, greatest);
  #else
  let first = (turn * task.all_rows + task.first_row + row) * task.all_segments;
  if (turn < ${stage}u) {
    return bitcast<vec4f>(totals_memory[first * SHARE_QUADS]);
  }
  if (turn == ${stage}u) {
    let total = team_reduce(own, kinds, greatest);
    if (live && thread % LANES == 0u) {
      let share = (first + task.first_column / LENGTH + segment) * SHARE_QUADS;
      totals_memory[share] = bitcast<vec4u>(total);
      totals_memory[share + 1u] = bitcast<vec4u>(vec4f(f32(greatest)));
    }
  }
  return own;
  #end
}

fn lane_sum(v: vec4f) -> f32 {
  return (v.x + v.y) + (v.z + v.w);
}

// The sums of the first `kinds` of four kinds of term over the whole row, as the kernel's round `turn`.
fn row_sums(turn: u32, kinds: u32, a: vec4f, b: vec4f, c: vec4f, d: vec4f) -> vec4f {
  return row_reduce(turn, vec4f(lane_sum(a), lane_sum(b), lane_sum(c), lane_sum(d)), kinds, false);
}

fn row_sum(turn: u32, terms: vec4f) -> f32 {
  return row_sums(turn, 1u, terms, vec4f(), vec4f(), vec4f()).x;
}

fn row_means(turn: u32, kinds: u32, a: vec4f, b: vec4f, c: vec4f, d: vec4f) -> vec4f {
  return row_sums(turn, kinds, a, b, c, d) * task.reciprocal;
}

fn row_mean(turn: u32, terms: vec4f) -> f32 {
  return row_sum(turn, terms) * task.reciprocal;
}

fn row_max(turn: u32, terms: vec4f) -> f32 {
  return row_reduce(turn, vec4f(max(max(terms.x, terms.y), max(terms.z, terms.w))), 1u, true).x;
}

#for name in sums
var<private> ${name}_sum: Tile;

fn accumulate_${name}(j: u32, term: vec4f) {
  #if forms[name].dtype
  if (live || TEAMS == 1u) {
    ${name}_sum[j] += term;
  }
  #end
}
#end

fn seek(number: u32, wanted: bool) {
  live = wanted & (number < task.rows);
  row = select(0u, number, live);
  place = place_of(row);
}

// Starts loading a team's next row: memory is otherwise idle while this one is reduced.
fn start_reading(number: u32, wanted: bool) {
  seek(number, wanted);
  for (var j = 0u; j < QUADS; j++) {
    #for name in read_ahead
    ${name}_next[j] = read_${name}(readable(j), 0u);
    #end
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) index: u32) {
  var group = workgroup_number(id, grid);
  if (group >= task.workgroups) {
    return;
  }
  #if stage is not None
  segment = group % task.segments;
  group /= task.segments;
  #end
  thread = ${"index % TEAMS * LANES + index / TEAMS" if across else "index"};
  let team = thread / LANES;
  let entry = group * TEAMS + team;
  seek(entry, true);
  #if paired
  lead = row_start(task.${paired}, place) & task.width & 1u;
  #end
  #if not summing
  ${kernel.partition(".")[2]}();
  #else
  // A team takes every `task.teams`th row, and has its own row of each sum.
  start_reading(entry, entry < task.teams);
  for (var first = group * TEAMS; first < task.rows; first += task.teams) {
    #for name in read_ahead
    ${name}_held = ${name}_next;
    #end
    start_reading(first + team + task.teams, entry < task.teams);
    seek(first + team, entry < task.teams);
    ${kernel.partition(".")[2]}();
  }
  live = entry < task.teams;
  place = Place();
  place[0].x = select(0u, entry, live);
  #for name in [name for name in sums if forms[name].dtype]
  // An earlier piece of the task has left its sums here.
  if (live & (task.first_row > 0u)) {
    for (var j = 0u; j < QUADS; j++) {
      ${name}_sum[j] += load_${name}(j);
    }
  }
  for (var j = 0u; j < QUADS; j++) {
    store_${name}(j, ${name}_sum[j]);
  }
  #end
  #end
}
