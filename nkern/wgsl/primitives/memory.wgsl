// The binding of one operand, `x`, and how a quad of it is read and written, `distance` elements on from a Spot.
// A read is a fetch, which need not be waited for, and then the unpacking of what it brought.

#if x.access == "quads"
alias ${x.name}_Word = ${"vec4u" if x.bits == 32 else "vec2u" if x.bits == 16 else "u32"};
#elif x.written and x.bits < 32
alias ${x.name}_Word = atomic<u32>;
#else
alias ${x.name}_Word = u32;
#end

@group(0) @binding(${present.index(x) + 1})
var<storage, ${"read_write" if x.writable else "read"}> ${x.name}_memory: array<${x.name}_Word>;

#if x.access == "quads"

alias ${x.name}_Fetched = ${x.name}_Word;

fn fetch_${x.name}(at: Spot, distance: u32) -> ${x.name}_Fetched {
  return ${x.name}_memory[(row_start(task.${x.name}, at.place) + distance) / 4u + at.column / 4u];
}

fn unpacked_${x.name}(fetched: ${x.name}_Fetched, at: Spot, distance: u32) -> Bits {
  return ${"sign_extended" if x.dtype == "int32" else "low_bits"}(unpack_${x.bits}(fetched));
}

fn write_at_${x.name}(at: Spot, distance: u32, bits: Bits) {
  let quad = (row_start(task.${x.name}, at.place) + distance) / 4u + at.column / 4u;
  if (at.count == 4u) {
    ${x.name}_memory[quad] = pack_${x.bits}(bits.low);
  } else if (at.count > 0u) {
    let old = unpack_${x.bits}(${x.name}_memory[quad]);
    ${x.name}_memory[quad] = pack_${x.bits}(select(old, bits.low, COMPONENTS < vec4u(at.count)));
  }
}

#else

fn elements_of_${x.name}(at: Spot) -> vec4u {
  let start = row_start(task.${x.name}, at.place);
  let columns = at.column + min(COMPONENTS, vec4u(max(at.count, 1u) - 1u)) * SPACING;
  #if x.access in ("contiguous", "words")
  return start + columns;
  #elif x.access == "strided"
  return start + columns * task.${x.name}.step;
  #elif x.access == "repeated"
  let repeat = task.${x.name}.repeat;
  return start + (task.first_column % repeat + columns) / repeat * task.${x.name}.step;
  #else
  return vec4u(start);
  #end
}

fn words_of_${x.name}(i: vec4u) -> vec4u {
  return vec4u(${x.name}_memory[i.x], ${x.name}_memory[i.y], ${x.name}_memory[i.z], ${x.name}_memory[i.w]);
}

#if x.bits == 16 and x.access in ("contiguous", "words")
// Four neighbours lie in two words, or across three. With "words", only a short quad can start halfway along one.
alias ${x.name}_Fetched = vec3u;

fn starts_halfway_${x.name}(at: Spot, distance: u32) -> bool {
  return ((elements_of_${x.name}(at).x + distance) % 2u == 1u)${" & (at.count < 4u)" if x.access == "words" else ""};
}
#else
alias ${x.name}_Fetched = ${"Bits" if x.bits == 64 else "vec4u"};
#end

fn fetch_${x.name}(at: Spot, distance: u32) -> ${x.name}_Fetched {
  let i = elements_of_${x.name}(at) + distance;
  #if x.bits == 64
  return Bits(words_of_${x.name}(2u * i), words_of_${x.name}(2u * i + 1u));
  #elif x.bits == 16 and x.access in ("contiguous", "words")
  return words_of_${x.name}(i / 2u).xzw;
  #else
  return words_of_${x.name}(i / ${32 // x.bits}u);
  #end
}

fn unpacked_${x.name}(words: ${x.name}_Fetched, at: Spot, distance: u32) -> Bits {
  #if x.bits == 64
  return words;
  #elif x.bits == 32
  return ${"sign_extended" if x.dtype == "int32" else "low_bits"}(words);
  #elif x.bits == 16 and x.access in ("contiguous", "words")
  let shifted = (words.xy >> vec2u(16u)) | (words.yz << vec2u(16u));
  return low_bits(unpack_16(select(words.xy, shifted, starts_halfway_${x.name}(at, distance))));
  #else
  let i = elements_of_${x.name}(at) + distance;
  return low_bits((words >> (i % ${32 // x.bits}u * ${x.bits}u)) & vec4u(${2**x.bits - 1}u));
  #end
}

fn put_${x.name}(i: u32, low: u32, high: u32) {
  #if x.bits == 64
  ${x.name}_memory[2u * i] = low;
  ${x.name}_memory[2u * i + 1u] = high;
  #elif x.bits == 32
  ${x.name}_memory[i] = low;
  #else
  // The rest of the word may be another thread's.
  let shift = i % ${32 // x.bits}u * ${x.bits}u;
  let mask = ${2**x.bits - 1}u << shift;
  let word = &${x.name}_memory[i / ${32 // x.bits}u];
  atomicAnd(word, ~mask);
  atomicOr(word, (low << shift) & mask);
  #end
}

fn write_at_${x.name}(at: Spot, distance: u32, bits: Bits) {
  let i = elements_of_${x.name}(at) + distance;
  #if x.access == "broadcast"
  if (at.column == 0u && at.count > 0u) {
    put_${x.name}(i.x, bits.low.x, bits.high.x);
  }
  #else
  var alone = COMPONENTS < vec4u(at.count);
  #if x.bits == 16 and x.access in ("contiguous", "words")
  // Two neighbours that fill a word need no exchange.
  if ((at.count == 4u) & !starts_halfway_${x.name}(at, distance)) {
    let words = pack_16(bits.low);
    atomicStore(&${x.name}_memory[i.x / 2u], words.x);
    atomicStore(&${x.name}_memory[i.x / 2u + 1u], words.y);
    return;
  }
  for (var component = 0u; component < 3u; component++) {
    if (i[component] % 2u == 0u && alone[component + 1u]) {
      atomicStore(&${x.name}_memory[i[component] / 2u], bits.low[component] | (bits.low[component + 1u] << 16u));
      alone[component] = false;
      alone[component + 1u] = false;
    }
  }
  #end
  for (var component = 0u; component < 4u; component++) {
    if (alone[component]) {
      put_${x.name}(i[component], bits.low[component], bits.high[component]);
    }
  }
  #end
}

#end

fn read_${x.name}(at: Spot, distance: u32) -> Bits {
  return unpacked_${x.name}(fetch_${x.name}(at, distance), at, distance);
}

fn write_${x.name}(at: Spot, bits: Bits) {
  write_at_${x.name}(at, 0u, bits);
}
