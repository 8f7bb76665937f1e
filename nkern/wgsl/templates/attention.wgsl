// One result of attention for many rows: y or a gradient. A workgroup has a tile's rows of it, and goes along the
// columns that those meet. For d_k and d_v a tile's rows are keys, and its columns are rows of q.
//
//   result   weights                         weighed
//   y        the online softmax              v
//   d_v      p = exp(s - lse)                grad
//   d_q      p * (grad . v - delta) * slope  k
//   d_k      the same                        q

#include "primitives/attention/batch"
#include "primitives/attention/band"
#include "primitives/attention/mask"
#include "primitives/attention/tiles"
#include "kernels/attention"

#for by_key in [result in ("d_k", "d_v")]

const LSE = 0u;
const DELTA = 1u;

var<private> peak: array<vec4f, 2u>;
// Of this thread's columns only, until the end.
var<private> mass: array<vec4f, 2u>;

// A sequence's number, and one of its tiles. Under a causal mask those with the most columns come first.
fn tile_at(rank: u32) -> vec2u {
  #if specs["sequences"].dtype
  let tile = ${"rank" if by_key else "task.tiles - 1u - rank"};
  let found = sequence_holding(tile, ${"1u" if by_key else "task.group"}, SIDE, 1u);
  return vec2u(found.x, tile - found.y);
  #else
  return vec2u(rank % task.count, ${"rank / task.count" if by_key else "task.tiles - 1u - rank / task.count"});
  #end
}

fn weights_of(sequence: Sequence, head: u32, rows: vec2u, columns: vec2u) -> Tile {
  var tile = dots_of_${"k_q" if by_key else "q_k"}(sequence, head, rows, columns);
  #if result in ("d_q", "d_k")
  let d_weights = dots_of_${"v_grad" if by_key else "grad_v"}(sequence, head, rows, columns);
  #end
  for (var j = 0u; j < 4u; j++) {
    let column = columns.x + 4u * own().y + j;
    let partners = select(vec2u(), ${"keys_seen" if by_key else "rows_seeing"}(sequence, column), column < columns.y);
    for (var i = 0u; i < 2u; i++) {
      let quad = rows.x + 4u * own_quad(i) + COMPONENTS;
      let ${"keys" if by_key else "queries"} = min(quad, vec4u(rows.y - 1u));
      let ${"queries" if by_key else "keys"} = vec4u(min(column, columns.y - 1u));
      let scores = score(tile[2u * j + i]);
      var found = select(vec4f(HIDDEN), masked(scores, sequence, head, queries, keys), are_within(quad, partners));
      #if result != "y"
      found = weight(found, numbers_of_statistics(sequence, head, queries, LSE));
      #end
      #if result in ("d_q", "d_k")
      found *= (d_weights[2u * j + i] - numbers_of_statistics(sequence, head, queries, DELTA)) * slope(scores);
      #end
      tile[2u * j + i] = found;
    }
  }
  return ${"softmax_step(tile)" if result == "y" else "tile"};
}

fn softmax_step(scores: Tile) -> Tile {
  var peaks = peak;
  for (var n = 0u; n < 8u; n++) {
    peaks[n % 2u] = max(peaks[n % 2u], scores[n]);
  }
  peaks = across_columns(peaks, true);
  var weights: Tile;
  for (var i = 0u; i < 2u; i++) {
    let factor = weight(peak[i], peaks[i]);
    mass[i] *= factor;
    for (var j = 0u; j < 4u; j++) {
      weights[2u * j + i] = weight(scores[2u * j + i], peaks[i]);
      mass[i] += weights[2u * j + i];
      for (var slab = 0u; slab < SLABS; slab++) {
        totals[slab][2u * j + i] *= factor;
      }
    }
  }
  peak = peaks;
  return weights;
}

fn store_rows(sequence: Sequence, head: u32, rows: vec2u) {
  #if result == "y"
  let masses = across_columns(mass, false);
  #end
  // Stores are too long to unroll. Indexing a copy leaves `totals` in registers. With a Tile's type, the copy makes
  // NVIDIA's compiler produce a shader that is twelve times slower, and so it has a spare quad.
  var finished: array<vec4f, 8u * SLABS + 1u>;
  for (var i = 0u; i < 2u; i++) {
    let share = ${"select(share_of(masses[i]), vec4f(not_a_number()), sequence.is_bad)" if result == "y" else "1.0"};
    for (var slab = 0u; slab < SLABS; slab++) {
      let sums = totals[slab];
      let block = transpose(mat4x4f(sums[i] * share, sums[2u + i] * share, sums[4u + i] * share, sums[6u + i] * share));
      for (var r = 0u; r < 4u; r++) {
        finished[8u * slab + 4u * i + r] = block[r];
      }
    }
    #if result == "y" and specs["lse"].dtype
    let r = own().y % 4u;
    if (own().y < 4u && rows.x + 4u * own_quad(i) + r < rows.y) {
      set_lse(sequence, head, rows.x + 4u * own_quad(i) + r, 0u, log_sum_exp(peak[i][r], masses[i][r]));
    }
    #end
  }
  for (var n = 0u; n != 8u * SLABS; n++) {
    let row = rows.x + 4u * own_quad(n / 4u % 2u) + n % 4u;
    if (row < rows.y) {
      set_${result}(sequence, head, row, n / 8u * SIDE + 4u * own().y, finished[n]);
    }
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) index: u32) {
  if (workgroup_number(id, grid) >= task.workgroups) {
    return;
  }
  let group = task.first_group + workgroup_number(id, grid);
  let head = group % task.kv_heads;
  let tile = tile_at(group / task.kv_heads);
  let sequence = sequence_at(tile.x);
  let count = ${"sequence.keys" if by_key else "sequence.queries * task.group"};
  let rows = vec2u(tile.y * SIDE, min((tile.y + 1u) * SIDE, count));
  if (rows.x >= rows.y || count <= task.few_rows) {
    return;
  }
  thread = index % THREADS;
  peak = array(vec4f(LEAST), vec4f(LEAST));
  #for meets in ["rows_seeing" if by_key else "keys_seen"]
  let stop = ${meets}(sequence, rows.y - 1u).y;
  for (var first = ${meets}(sequence, rows.x).x; first < stop; first += SIDE) {
    add_weighted(weights_of(sequence, head, rows, vec2u(first, stop)), sequence, head, vec2u(first, stop));
  }
  #end
  store_rows(sequence, head, rows);
}

#end
