// What every shader is told about its dispatch. `Step.uniform` packs it.

// One number for each axis but the last, innermost first.
const AXES = ${axes}u;
alias Place = array<vec4u, AXES>;

// How an operand lies in its binding, in elements. Negative distances wrap.
struct Line {
  jumps: Place,
  start: u32,
  step: u32,
  repeat: u32,
  extra_size: u32,
  pitch: u32,
}

struct Task {
  spans: Place,
  #for x in present
  ${x.name}: Line,
  #end
  #for name in numbers
  ${name}: ${numbers[name]},
  #end
}

@group(0) @binding(0) var<uniform> task: Task;

// A quad: `count` elements of one row, from `column`. An empty one lies where it is still safe to read.
struct Spot {
  place: Place,
  column: u32,
  count: u32,
}

const COMPONENTS = vec4u(0u, 1u, 2u, 3u);
// Columns from one element of a quad to the next.
const SPACING = ${spacing}u;

fn place_of(row: u32) -> Place {
  var place: Place;
  place[0].x = row;
  // Given a condition on uniforms alone, Mesa 22 may compile the shader again for every dispatch, and leak it.
  if ((task.rank > 1u) & (row > 0u)) {
    place[0].y = row / task.spans[0].y;
    // A division takes 25 instructions, so axes that are not there are spared it.
    if ((task.rank > 2u) & (place[0].y > 0u)) {
      for (var i = 0u; i < AXES; i++) {
        place[i] = vec4u(row) / task.spans[i];
      }
    }
  }
  return place;
}

fn row_start(line: Line, place: Place) -> u32 {
  var start = line.start;
  for (var i = 0u; i < AXES; i++) {
    start += dot(place[i], line.jumps[i]);
  }
  return start;
}

// An axis of the grid is short, so workgroups are laid out on two. The last layer may run past `task.workgroups`.
fn workgroup_number(id: vec3u, grid: vec3u) -> u32 {
  return id.y * grid.x + id.x;
}
