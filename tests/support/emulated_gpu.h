// Just enough CUDA for opwire's kernels, on the host. Each thread of a block is a coroutine. They
// take turns, last first, and a barrier ends a turn.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__

static struct { unsigned x; } threadIdx, blockIdx, blockDim;

namespace emulator {

constexpr int MAX_THREADS = 256;
static ucontext_t scheduler, threads[MAX_THREADS];
static char stacks[MAX_THREADS][32 << 10];
static bool finished[MAX_THREADS];
static double mailbox[MAX_THREADS];
static void (*body)();

static void thread_main() {
  body();
  finished[threadIdx.x] = true;
}

static void barrier() { swapcontext(&threads[threadIdx.x], &scheduler); }

static void run(int blocks, int block_size) {
  blockDim.x = block_size;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    for (int t = 0; t < block_size; ++t) {
      getcontext(&threads[t]);
      threads[t].uc_stack.ss_sp = stacks[t];
      threads[t].uc_stack.ss_size = sizeof stacks[t];
      threads[t].uc_link = &scheduler;
      makecontext(&threads[t], thread_main, 0);
      finished[t] = false;
    }
    for (bool running = true; running;) {
      running = false;
      for (threadIdx.x = block_size; threadIdx.x--;) {
        if (finished[threadIdx.x]) continue;
        running = true;
        swapcontext(&scheduler, &threads[threadIdx.x]);
      }
    }
  }
}

template <typename... Parameters>
static int launch(void (*kernel)(Parameters...), int blocks, int block_size, int count, void** args,
                  int* sizes) {
  if (count != sizeof...(Parameters) || ((*sizes++ != sizeof(Parameters)) || ...)) return 0;
  static void (*target)(Parameters...);
  static void** arguments;
  target = kernel, arguments = args;
  body = [] {
    struct Call {
      Call(Parameters... values) { target(values...); }
    };
    void** next = arguments;
    Call{*static_cast<Parameters*>(*next++)...};  // Braces fix the order of evaluation.
  };
  run(blocks, block_size);
  return 1;
}

template <typename To, typename From>
static To bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace emulator

#define ENTRY(name)                                                                        \
  extern "C" int launch_##name(int blocks, int size, int count, void** args, int* sizes) { \
    return emulator::launch(name, blocks, size, count, args, sizes);                       \
  }

inline void __syncthreads() { emulator::barrier(); }
inline void __syncwarp() { emulator::barrier(); }

template <typename T>
inline T __shfl_xor_sync(unsigned, T value, int offset) {
  memcpy(&emulator::mailbox[threadIdx.x], &value, sizeof value);
  emulator::barrier();
  memcpy(&value, &emulator::mailbox[threadIdx.x ^ offset], sizeof value);
  emulator::barrier();
  return value;
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  emulator::mailbox[threadIdx.x] = vote;
  emulator::barrier();
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) {
    votes |= unsigned(emulator::mailbox[threadIdx.x / 32 * 32 + lane]) << lane;
  }
  emulator::barrier();
  return votes;
}

template <typename T>
inline void atomicMin(T* cell, T value) { if (value < *cell) *cell = value; }
template <typename T>
inline void atomicMax(T* cell, T value) { if (value > *cell) *cell = value; }

template <typename T>
inline void atomicAdd(T* cell, T value) { *cell += value; }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline float __uint_as_float(unsigned x) { return emulator::bits<float>(x); }
inline unsigned __float_as_uint(float x) { return emulator::bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return emulator::bits<double>(x); }
inline float from_float16(unsigned short x) { return emulator::bits<_Float16>(x); }
inline unsigned short to_float16(float x) { return emulator::bits<unsigned short>(_Float16(x)); }
