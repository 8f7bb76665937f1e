// The binding of a matmul's factor, `x`, which is read `x.vec` elements at a time, in loads of `x.load` bytes.
// With no such load, the elements are gathered one by one. A vector of less than a word comes with its neighbours.

@group(0) @binding(${present.index(x) + 1})
var<storage, ${"read_write" if x.writable else "read"}> ${x.name}_memory: array<${"vec4u" if x.load == 16 else "vec2u" if x.load == 8 else "u32"}>;

alias ${x.name}_Words = array<u32, ${max(x.vec * x.bits // 32, 1)}>;

// Where a row of this workgroup's matrix starts.
fn start_of_${x.name}(row: u32, rows: u32) -> u32 {
  return row_start(task.${x.name}, Place(vec4u(matrix * rows + row, matrix, batch, 0u)));
}

// The word that holds element `i`, shifted to start there.
fn word_of_${x.name}(i: u32) -> u32 {
  return ${x.name}_memory[i / ${32 // x.bits}u] >> (i % ${32 // x.bits}u * ${x.bits}u);
}

// A vector as it is stored. It starts inside its row; what lies past `width` is arbitrary.
fn words_of_${x.name}(start: u32, column: u32, width: u32) -> ${x.name}_Words {
  var words: ${x.name}_Words;
  #if x.load > 4
  let first = start / ${8 * x.load // x.bits}u + column / ${8 * x.load // x.bits}u;
  for (var i = 0u; i < ${x.vec * x.bits // 8 // x.load}u; i++) {
    let loaded = ${x.name}_memory[first + i];
    for (var j = 0u; j < ${x.load // 4}u; j++) {
      words[i * ${x.load // 4}u + j] = loaded[j];
    }
  }
  #elif x.load == 4
  words[0] = ${x.name}_memory[start / ${32 // x.bits}u + column / ${32 // x.bits}u];
  #elif x.load
  words[0] = ${x.name}_memory[(start + column) / ${32 // x.bits}u];
  #else
  for (var i = 0u; i < ${x.vec}u; i++) {
    let element = word_of_${x.name}(start + min(column + i, width - 1u) * task.${x.name}.step) & ${2**x.bits - 1}u;
    words[i / ${32 // x.bits}u] |= element << (i % ${32 // x.bits}u * ${x.bits}u);
  }
  #end
  return words;
}

// Without those neighbours. This is the first use of the load, so it is left until the vector is needed.
fn lowered_${x.name}(words: ${x.name}_Words, start: u32, column: u32) -> ${x.name}_Words {
  #if x.load and x.vec * x.bits < 32
  return ${x.name}_Words(words[0] >> (${"column" if x.load == 4 else "(start + column)"} % ${32 // x.bits}u * ${x.bits}u));
  #else
  return words;
  #end
}

fn widened_${x.name}(words: ${x.name}_Words) -> Vec {
  var vec: Vec;
  for (var q = 0u; q < QUADS; q++) {
    #if x.bits == 32
    vec[q] = bitcast<vec4f>(vec4u(words[4u * q], words[4u * q + 1u], words[4u * q + 2u], words[4u * q + 3u]));
    #else
    vec[q] = unpack_${x.dtype}(vec2u(words[2u * q], words[2u * q + 1u]));
    #end
  }
  return vec;
}

fn vec_of_${x.name}(start: u32, column: u32, width: u32) -> Vec {
  return widened_${x.name}(words_of_${x.name}(start, column, width));
}
