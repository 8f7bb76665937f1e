// Calls `kernel()` with a row group of threads on one row, or on one split of a row too wide for their registers.
// Splits take a launch for each pass: pass `current_pass` is noted in `totals`, and those before it are found there.

#include "primitives/operands"
#include "primitives/reductions"
#include "kernels/" + kernel.partition(".")[0]

const QUADS = ${quads}u;
const GROUPS = THREADS / THREADS_PER_ROW;
const LENGTH = 4u * QUADS * THREADS_PER_ROW;

// A thread's share of a row, in registers.
alias Tile = array<vec4f, QUADS>;

var<private> row: u32;
var<private> place: Place;
var<private> split_index: u32;
// Row groups beyond the last row still have barriers to keep, so they go through the first row and store nothing.
var<private> live: bool;
// With 1, the row's first quad is short, and the others then start on a word of `word_paired`.
var<private> lead: u32;

fn readable(j: u32) -> Spot {
  let start = split_index * LENGTH + 4u * j * THREADS_PER_ROW + thread % THREADS_PER_ROW * ${1 if spacing > 1 else 4}u;
  // These are inside every row which this shader is used for.
  if (j >= ${int(bool(word_paired))}u && j + 1u <= ${whole}u) {
    return Spot(place, start - lead, 4u);
  }
  let column = max(start, lead) - lead;
  let within = column < task.width;
  #if ragged
  let count = (min(task.width, start + 4u * SPACING - lead) - column + SPACING - 1u) / SPACING;
  #else
  let count = 4u;
  #end
  return Spot(place, select(0u, column, within), select(0u, count, within));
}

fn spot(j: u32) -> Spot {
  let at = readable(j);
  return Spot(at.place, at.column, select(0u, at.count, live || GROUPS == 1u));
}

// The inputs that a thread holds as they were stored: its share of the `data` of each row, and of what is `steady`.
#for x in present
#if x.name in data + steady
var<private> ${x.name}_held: array<${x.name}_Fetched, QUADS>;
var<private> ${x.name}_next: array<${x.name}_Fetched, QUADS>;

fn hold_${x.name}() {
  for (var j = 0u; j < QUADS; j++) {
    ${x.name}_held[j] = fetch_${x.name}(readable(j), 0u);
  }
}
#end

fn bits_of_${x.name}(j: u32) -> Bits {
  #if x.name in data + steady
  return unpacked_${x.name}(${x.name}_held[j], readable(j), 0u);
  #else
  return read_${x.name}(readable(j), 0u);
  #end
}
#end

// To a compiler these are then other words, so it widens them again and keeps no floats, which take twice the registers.
fn keep_packed() {
  #for name in [name for name in data if packs and specs[name].bits == 16]
  for (var j = 0u; j < QUADS; j++) {
    ${name}_held[j] += ${name}_Fetched(task.zero);
  }
  #end
}

// `v`, with `fill` in the components that lie past the row's end.
fn inside(j: u32, v: vec4f, fill: f32) -> vec4f {
  return select(vec4f(fill), v, COMPONENTS < vec4u(readable(j).count));
}

fn row_reduce(pass_index: u32, own: vec4f, kinds: u32, reduction: u32) -> vec4f {
  #if current_pass is None
  let total = group_merge(own, kinds, reduction);
  keep_packed();
  return total;
  #else
  let first = (pass_index * task.all_rows + task.first_row + row) * task.all_splits;
  if (pass_index < ${current_pass}u) {
    return bitcast<vec4f>(totals_memory[first * SHARE_QUADS]);
  }
  if (pass_index == ${current_pass}u) {
    let total = group_merge(own, kinds, reduction);
    if (live && thread % THREADS_PER_ROW == 0u) {
      let share = (first + task.first_column / LENGTH + split_index) * SHARE_QUADS;
      totals_memory[share] = bitcast<vec4u>(total);
      totals_memory[share + 1u] = bitcast<vec4u>(vec4f(f32(reduction)));
    }
  }
  return own;
  #end
}

// The sums of the first `kinds` of four kinds of term over the whole row, as the kernel's pass `pass_index`.
fn row_sums(pass_index: u32, kinds: u32, a: vec4f, b: vec4f, c: vec4f, d: vec4f) -> vec4f {
  return row_reduce(pass_index, vec4f(quad_sum(a), quad_sum(b), quad_sum(c), quad_sum(d)), kinds, SUM);
}

fn row_sum(pass_index: u32, terms: vec4f) -> f32 {
  return row_sums(pass_index, 1u, terms, vec4f(), vec4f(), vec4f()).x;
}

fn row_means(pass_index: u32, kinds: u32, a: vec4f, b: vec4f, c: vec4f, d: vec4f) -> vec4f {
  return row_sums(pass_index, kinds, a, b, c, d) * task.reciprocal;
}

fn row_mean(pass_index: u32, terms: vec4f) -> f32 {
  return row_sum(pass_index, terms) * task.reciprocal;
}

fn row_max(pass_index: u32, terms: vec4f) -> f32 {
  return row_reduce(pass_index, vec4f(quad_max(terms)), 1u, MAX).x;
}

// The row's peak, the sum of `exp(x - peak)` over it, and two other sums, from this thread's.
fn row_mass(pass_index: u32, peak: f32, masses: vec4f, c: vec4f, d: vec4f) -> vec4f {
  return row_reduce(pass_index, vec4f(peak, quad_sum(masses), quad_sum(c), quad_sum(d)), 4u, MASS);
}

// False in most of a wide row's splits.
fn may_hold(column: u32) -> bool {
  return column + lead - task.first_column - split_index * LENGTH < LENGTH;
}

fn is_at(j: u32, column: u32) -> vec4<bool> {
  let at = readable(j);
  return (task.first_column + at.column + COMPONENTS * SPACING == vec4u(column)) & (COMPONENTS < vec4u(at.count));
}

#for name in sums
var<private> ${name}_sum: Tile;

fn accumulate_${name}(j: u32, term: vec4f) {
  #if specs[name].dtype
  if (live || GROUPS == 1u) {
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

// Starts loading a row group's next row: memory is otherwise idle while this one is reduced.
fn start_reading(number: u32, wanted: bool) {
  seek(number, wanted);
  // Outside a branch, a driver would put the loads off until they are needed.
  if (live) {
    for (var j = 0u; j < QUADS; j++) {
      #for name in data
      ${name}_next[j] = fetch_${name}(readable(j), 0u);
      #end
    }
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) index: u32) {
  var workgroup = workgroup_number(id, grid);
  if (workgroup >= task.workgroups) {
    return;
  }
  #if current_pass is not None
  split_index = workgroup % task.splits;
  workgroup /= task.splits;
  #end
  thread = ${"index % GROUPS * THREADS_PER_ROW + index / GROUPS" if across else "index"};
  let group = thread / THREADS_PER_ROW % GROUPS;
  let entry = workgroup * GROUPS + group;
  seek(entry, true);
  #if word_paired
  lead = row_start(task.${word_paired}, place) & task.width & 1u;
  #end
  #for name in steady + (() if summing else data)
  hold_${name}();
  #end
  #if not summing
  ${kernel.partition(".")[2]}();
  #else
  // A row group takes every `task.groups`th row, and has its own row of each sum.
  #if reads_ahead
  start_reading(entry, entry < task.groups);
  #end
  for (var first = workgroup * GROUPS; first < task.rows; first += task.groups) {
    #if reads_ahead
    #for name in data
    ${name}_held = ${name}_next;
    #end
    start_reading(first + group + task.groups, entry < task.groups);
    #end
    seek(first + group, entry < task.groups);
    #for name in () if reads_ahead else data
    hold_${name}();
    #end
    ${kernel.partition(".")[2]}();
  }
  live = entry < task.groups;
  place = Place();
  place[0].x = select(0u, entry, live);
  #for name in [name for name in sums if specs[name].dtype]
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
