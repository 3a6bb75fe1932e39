// Needs Bits. Both kernels take one warp for each tile.

extern "C" __global__ void count_tiles(int64* counts, int64 count, const uint8* __restrict__ mask) {
  count_tile(counts, count, [=](int64 i) { return mask[i] != 0; });
}

extern "C" __global__ void compress(Bits* __restrict__ out, const int64* ends, int64 count,
                                    const uint8* __restrict__ mask,
                                    const Bits* __restrict__ values) {
  visit_tile(
      ends, count, [=](int64 i) { return mask[i] != 0; },
      [=](int64 i, bool is_chosen, int64 rank) {
        if (is_chosen) out[rank] = values[i];
      });
}
