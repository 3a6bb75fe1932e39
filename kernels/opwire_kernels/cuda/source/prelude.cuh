// What every kernel may use. All offsets are 64-bit.

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint64 = unsigned long long;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int TILE = 1024;  // Elements that one warp scans.

// Neighbouring elements that move in one load or store.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  static constexpr int size = N;
  T items[N];
};

__device__ inline int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline int64 warp_index() { return thread_index() / WARP; }
__device__ inline int lane() { return threadIdx.x % WARP; }

// Returns rest % base and leaves rest / base. 64-bit division is slow, and seldom needed.
__device__ inline int64 take_digit(int64& rest, int64 base) {
  int64 quotient = (rest | base) >> 32 ? rest / base : unsigned(rest) / unsigned(base);
  int64 digit = rest - quotient * base;
  rest = quotient;
  return digit;
}

// Keeps the first bad position, for the host to report. An assert would poison the process.
__device__ inline void raise_flag(int64* flag, int64 position) { atomicMin(flag, position); }

// Goes through this warp's tile in order. Calls visit(i, is_chosen, rank) for each i below
// count, where rank is `before` plus the number chosen ahead of i. Returns the final rank.
template <typename Chooser, typename Visitor>
__device__ inline int64 scan_tile(int64 count, int64 before, Chooser chooser, Visitor visit) {
#pragma unroll 8
  for (int offset = 0; offset < TILE; offset += WARP) {
    int64 i = warp_index() * TILE + offset + lane();
    bool is_chosen = i < count && chooser(i);
    unsigned votes = __ballot_sync(ALL_LANES, is_chosen);
    if (i < count) visit(i, is_chosen, before + __popc(votes & ((1u << lane()) - 1)));
    before += __popc(votes);
  }
  return before;
}

template <typename Chooser>
__device__ inline void count_tile(int64* counts, int64 count, Chooser chooser) {
  if (warp_index() * TILE >= count) return;
  int64 chosen = scan_tile(count, 0, chooser, [](int64, bool, int64) {});
  if (lane() == 0) counts[warp_index()] = chosen;
}

// `ends` is the running sum of what count_tile stored.
template <typename Chooser, typename Visitor>
__device__ inline void visit_tile(const int64* ends, int64 count, Chooser chooser, Visitor visit) {
  if (warp_index() * TILE >= count) return;
  scan_tile(count, warp_index() ? ends[warp_index() - 1] : 0, chooser, visit);
}

// The names that formulas use.

template <typename T>
__device__ inline T choose(bool condition, T chosen, T otherwise) {
  return condition ? chosen : otherwise;
}

template <typename T>
__device__ inline uint64 wrapping(T x) { return uint64(x); }
__device__ inline float wrapping(float x) { return x; }
__device__ inline double wrapping(double x) { return x; }

template <typename T>
__device__ inline uint64 magnitude(T x) { return x > 0 ? uint64(x) : -uint64(x); }
__device__ inline float magnitude(float x) { return fabsf(x); }
__device__ inline double magnitude(double x) { return fabs(x); }

__device__ inline float from_bfloat16(uint16 bits) { return __uint_as_float(unsigned(bits) << 16); }

__device__ inline uint16 to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

// A double as a float from which a second rounding is as good as a first.
__device__ inline float round_to_odd(double x) {
  float nearest = float(x);
  return __uint_as_float((__float_as_uint(nearest) - (fabsf(nearest) > fabs(x))) | (nearest != x));
}

__device__ inline int64 saturate(double x, int64 least, int64 greatest) {
  return x >= double(greatest) ? greatest : x <= double(least) ? least : x == x ? int64(x) : 0;
}

