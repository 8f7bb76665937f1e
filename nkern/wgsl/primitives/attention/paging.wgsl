// Where a sequence's keys lie.

#if specs["table"].dtype

fn page_of(sequence: Sequence, key: u32) -> u32 {
  return index_in_table(sequence.slot, key / task.page_size, task.columns);
}

fn has_page(sequence: Sequence, key: u32) -> bool {
  return page_of(sequence, key) < task.pages;
}

fn place_of_key(sequence: Sequence, head: u32, key: u32) -> Place {
  return place_in(page_of(sequence, key), key % task.page_size, task.page_size, head, task.kv_heads);
}

#else

fn has_page(sequence: Sequence, key: u32) -> bool {
  return true;
}

fn place_of_key(sequence: Sequence, head: u32, key: u32) -> Place {
  return place_in(sequence.entry, sequence.first + key, task.keys, head, task.kv_heads);
}

#end
