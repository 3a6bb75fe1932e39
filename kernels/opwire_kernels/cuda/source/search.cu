// Needs Value and Index.

// NaN comes after everything else, and ties with itself.
__device__ inline bool precedes(Value element, Value value, bool right) {
  if (value != value) return right || element == element;
  return right ? element <= value : element < value;
}

// One thread for each value.
extern "C" __global__ void search_rows(Index* __restrict__ out, const Value* __restrict__ sequences,
                                       const Value* __restrict__ values, int64 count, int64 length,
                                       int64 per_row, int64 right) {
  int64 row = thread_index();
  if (row >= count) return;
  Value value = values[row];
  take_digit(row, per_row);
  const Value* sequence = sequences + row * length;
  int64 place = 0;
  for (int64 remaining = length; remaining;) {
    int64 step = remaining > 1 ? remaining / 2 : 1;
    if (precedes(sequence[place + step - 1], value, right)) place += step;
    remaining -= step;
  }
  out[thread_index()] = Index(place);
}
