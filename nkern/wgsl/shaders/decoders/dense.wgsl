// Weights that are stored as they are.

alias Row = u32;
alias Columns = u32;
alias Stored = values_Words;

fn open_decoder(thread: u32) {
}

fn row_at(n: u32) -> Row {
  return start_of_values(n, task.n);
}

fn columns_at(k: u32) -> Columns {
  return k;
}

fn fetch(row: Row, k: u32) -> Stored {
  return words_of_values(row, k, task.k);
}

fn decoded(row: Row, columns: Columns, stored: Stored) -> Run {
  return widened_values(stored);
}

fn weighted(row: Row, columns: Columns, stored: Stored, x: Run) -> f32 {
  return dot_runs(widened_values(stored), x);
}
