// Needs Cells (a Pack of Bits), Bits and Length.

template <typename Integer>
__device__ inline int64 round_up(Integer length) { return length; }
__device__ inline int64 round_up(double length) { return saturate(ceil(length), 0, 1ll << 62); }
__device__ inline int64 round_up(float length) { return round_up(double(length)); }

// One thread for each pack.
extern "C" __global__ void fill_prefixes(Cells* out, const Length* lengths, Bits one, int64 packs,
                                         int64 per_row) {
  int64 row = thread_index();
  if (row >= packs) return;
  int64 first = take_digit(row, per_row) * Cells::size;
  int64 ones = round_up(lengths[row]);
  Cells cells;
#pragma unroll
  for (int i = 0; i < Cells::size; ++i) cells.items[i] = first + i < ones ? one : Bits(0);
  out[thread_index()] = cells;
}
