// A matmul of many rows. DEPTH terms of each factor at a time pass through workgroup memory as float32,
// and every thread keeps a small tile of sums in registers.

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

fn quad_of_x(m: u32, k: u32) -> vec4f {
  return vec_of_x(start_of_x(m, task.m), k, task.k)[0];
}

fn quad_of_values(n: u32, k: u32) -> vec4f {
  let row = row_at(n);
  return decoded(row, columns_at(k), fetch(row, k))[0];
}

// The quad at `i` on an axis of this size, or else the last. What lies past M or N reaches only sums that are dropped.
fn nearest_quad(i: u32, size: u32) -> u32 {
  return min(i, (size - 1u) & ~3u);
}

#for name in ("x", "values")
#for rows in ["task.m" if name == "x" else "task.n"]
#for count in [(tile.height if name == "x" else tile.width) // 4]
// By term, and then by quad of rows.
var<workgroup> ${name}_tile: array<vec4f, TILE_K * ${count}u>;

// Four terms of four rows. Threads store whole vectors, since a store to one component may rewrite the others.
fn block_of_${name}(row: u32, k: u32) -> mat4x4f {
  var block: mat4x4f;
  for (var i = 0u; i < 4u; i++) {
    #if name in transposed
    let start = start_of_${name}(min(k + i, task.k - 1u), task.k);
    block[i] = select(vec4f(), vec_of_${name}(start, nearest_quad(row, ${rows}), ${rows})[0], k + i < task.k);
    #else
    block[i] = within(k, quad_of_${name}(min(row + i, ${rows} - 1u), nearest_quad(k, task.k)));
    #end
  }
  return ${"block" if name in transposed else "transpose(block)"};
}

fn stage_${name}(first_row: u32, first_k: u32, thread: u32) {
  const BLOCKS = vec2u(${count}u, TILE_K / 4u);
  for (var turn = 0u; turn < ${-(-count * tile.size_k // 4 // tile.threads)}u; turn++) {
    let number = turn * THREADS + thread;
    if (number < BLOCKS.x * BLOCKS.y) {
      #if name in transposed
      let at = vec2u(number % BLOCKS.x, number / BLOCKS.x);
      #else
      let at = vec2u(number / BLOCKS.y, number % BLOCKS.y);
      #end
      let block = block_of_${name}(first_row + 4u * at.x, first_k + 4u * at.y);
      for (var i = 0u; i < 4u; i++) {
        ${name}_tile[(4u * at.y + i) * BLOCKS.x + at.x] = block[i];
      }
    }
  }
}
#end
#end
#end

fn add_term(term: u32, own: vec2u) {
  var weights: array<vec4f, ACROSS>;
  for (var j = 0u; j < ACROSS; j++) {
    weights[j] = values_tile[term * (WIDTH / 4u) + j * THREAD_GRID.y + own.y];
  }
  for (var i = 0u; i < DOWN; i++) {
    let x = x_tile[term * (HEIGHT / 4u) + i * THREAD_GRID.x + own.x];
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
  for (var k = share.first; k < share.stop; k += TILE_K) {
    // Starting halfway round gives the two factors to different threads, where there are enough.
    stage_x(share.m, k, thread);
    stage_values(share.n, k, (thread + THREADS / 2u) % THREADS);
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
