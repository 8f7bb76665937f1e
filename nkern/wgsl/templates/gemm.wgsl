// A matmul of many rows. TILE_K terms of each factor at a time pass through workgroup memory as float32,
// and every thread keeps a small tile of sums in registers. The next terms are fetched while these are added.

#include "primitives/matmul"

const THREADS = ${tile.threads}u;
const HEIGHT = ${tile.height}u;
const WIDTH = ${tile.width}u;
const TILE_K = ${tile.size_k}u;
// A thread's quads are a quad of each of its neighbours apart, so that together they read memory in order.
const THREAD_GRID = vec2u(${tile.threads_down}u, ${tile.threads_across}u);
const DOWN = ${tile.quads_down}u;
const ACROSS = ${tile.quads_across}u;
const SUMS = ${4 * tile.quads_down * tile.quads_across}u;

var<private> sums: array<vec4f, SUMS>;

alias x_Stored = x_Words;
alias values_Stored = Stored;

fn stored_x(m: u32, k: u32) -> x_Stored {
  return words_of_x(start_of_x(m, task.m), k, task.k);
}

fn stored_values(n: u32, k: u32) -> values_Stored {
  return fetch(row_at(n), k);
}

fn quad_of_x(m: u32, k: u32, stored: x_Stored) -> vec4f {
  return widened_x(stored)[0];
}

fn quad_of_values(n: u32, k: u32, stored: values_Stored) -> vec4f {
  return decoded(row_at(n), columns_at(k), stored)[0];
}

// The quad at `i` on an axis of this size, or else the last. What lies past M or N reaches only sums that are dropped.
fn nearest_quad(i: u32, size: u32) -> u32 {
  return min(i, (size - 1u) & ~3u);
}

#for name in ("x", "values")
#for rows in ["task.m" if name == "x" else "task.n"]
#for count in [(tile.height if name == "x" else tile.width) // 4]
#for turns in [-(-count * tile.size_k // 4 // tile.threads)]
// By term, and then by quad of rows.
const ${name}_LANES = ${tile.threads_down if name == "x" else tile.threads_across}u;
var<workgroup> ${name}_tile: array<array<array<vec4f, ${name}_LANES>, ${count}u / ${name}_LANES>, TILE_K>;
var<private> ${name}_fetched: array<${name}_Stored, ${4 * turns}u>;

// A block is four terms of four rows. This is its quad of rows, and its quad of terms.
fn ${name}_block(number: u32) -> vec2u {
  #if name in transposed
  return vec2u(number % ${count}u, number / ${count}u);
  #else
  return vec2u(number / (TILE_K / 4u), number % (TILE_K / 4u));
  #end
}

fn fetch_${name}(first: vec2u, thread: u32) {
  for (var turn = 0u; turn < ${turns}u; turn++) {
    let number = turn * THREADS + thread;
    if (number < ${count}u * TILE_K / 4u) {
      let at = first + 4u * ${name}_block(number);
      for (var i = 0u; i < 4u; i++) {
        #if name in transposed
        let start = start_of_${name}(min(at.y + i, task.k - 1u), task.k);
        ${name}_fetched[4u * turn + i] = words_of_${name}(start, nearest_quad(at.x, ${rows}), ${rows});
        #else
        ${name}_fetched[4u * turn + i] = stored_${name}(min(at.x + i, ${rows} - 1u), nearest_quad(at.y, task.k));
        #end
      }
    }
  }
}

// Threads store whole vectors, since a store to one component may rewrite the others.
fn stage_${name}(first: vec2u, thread: u32) {
  for (var turn = 0u; turn < ${turns}u; turn++) {
    let number = turn * THREADS + thread;
    if (number < ${count}u * TILE_K / 4u) {
      let place = ${name}_block(number);
      let at = first + 4u * place;
      var block: mat4x4f;
      for (var i = 0u; i < 4u; i++) {
        let stored = ${name}_fetched[4u * turn + i];
        #if name in transposed
        block[i] = select(vec4f(), widened_${name}(stored)[0], at.y + i < task.k);
        #else
        block[i] = within(at.y, quad_of_${name}(min(at.x + i, ${rows} - 1u), nearest_quad(at.y, task.k), stored));
        #end
      }
      let by_term = ${"block" if name in transposed else "transpose(block)"};
      for (var i = 0u; i < 4u; i++) {
        ${name}_tile[4u * place.y + i][place.x / ${name}_LANES][place.x % ${name}_LANES] = by_term[i];
      }
    }
  }
}
#end
#end
#end
#end

fn add_term(term: u32, own: vec2u) {
  var weights: array<vec4f, ACROSS>;
  for (var j = 0u; j < ACROSS; j++) {
    weights[j] = values_tile[term][j][own.y];
  }
  for (var i = 0u; i < DOWN; i++) {
    let x = x_tile[term][i][own.x];
    for (var row = 0u; row < 4u; row++) {
      for (var j = 0u; j < ACROSS; j++) {
        const SUM = (4u * i + row) * ACROSS + j;
        sums[SUM] = fma(vec4f(x[row]), weights[j], sums[SUM]);
      }
    }
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
  let group = workgroup_number(id, grid);
  if (group >= task.workgroups) {
    return;
  }
  open_decoder(thread);
  let share = share_of(group);
  let own = vec2u(thread / THREAD_GRID.y, thread % THREAD_GRID.y);
  // Starting halfway round gives the two factors to different threads, where there are enough.
  let other = (thread + THREADS / 2u) % THREADS;
  fetch_x(vec2u(share.m, share.first), thread);
  fetch_values(vec2u(share.n, share.first), other);
  for (var k = share.first; k < share.stop; k += TILE_K) {
    stage_x(vec2u(share.m, k), thread);
    stage_values(vec2u(share.n, k), other);
    fetch_x(vec2u(share.m, k + TILE_K), thread);
    fetch_values(vec2u(share.n, k + TILE_K), other);
    workgroupBarrier();
    for (var term = 0u; term ${"<" if unrolls else "!="} TILE_K; term++) {
      add_term(term, own);
    }
    workgroupBarrier();
  }

  // The epilogue is too long to unroll. Indexing a copy leaves `sums` in registers.
  var finished: array<vec4f, SUMS>;
  for (var i = 0u; i < SUMS; i++) {
    finished[i] = sums[i];
  }
  for (var i = 0u; i != SUMS; i++) {
    let row = i / ACROSS;
    let at = 4u * (vec2u(row / 4u, i % ACROSS) * THREAD_GRID + own);
    emit(share.m + at.x + row % 4u, share.n + at.y, finished[i]);
  }
}
