// What the kernels use of CUDA C++ and of ptx.cuh, for the host compiler. For tests only.
#include <utility>

#include "scheduler.h"

#define __global__ static
#define __device__ static
#define __forceinline__ inline
#define __shared__ static  // blocks run one after another
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct __align__(8) float2 {
  float x, y;
};
struct __align__(16) float4 {
  float x, y, z, w;
};

static inline float2 make_float2(float x, float y) { return {x, y}; }
static inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
static inline float smaller(float a, float b) { return a < b || b != b ? a : b; }
static inline float larger(float a, float b) { return a > b || b != b ? a : b; }
static inline double widen(float value) { return value; }
static inline float narrow(double value) { return value; }
static inline void __syncthreads() { shim::barrier(); }
#define fma __builtin_fma

// CuPy compiles with -ftz=true, which makes float32 arithmetic treat subnormals as zero.
static inline float flushed(float value) {
  return __builtin_fabsf(value) < __FLT_MIN__ ? 0.0f : value;
}
static inline float fmaf(float a, float b, float c) {
  return flushed(__builtin_fmaf(flushed(a), flushed(b), flushed(c)));
}

static inline bool require_aligned(const void* address, unsigned long bytes) {
  if ((unsigned long)address % bytes) shim::fault("misaligned address");
  return (unsigned long)address % bytes == 0;
}

template <typename T>
static inline T __ldg(const T* address) {
  return require_aligned(address, sizeof(T)) ? *address : T{};
}

static inline void atomicMin(unsigned long long* address, unsigned long long value) {
  if (value < *address) *address = value;
}

template <typename T>
static inline T __shfl_xor_sync(unsigned lanes, T value, int mask) {
  if (lanes != 0xffffffffu) shim::fault("the shim shuffles whole warps only");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shim::shuffle_xor(bits, mask);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// Until it is waited for, the target holds NaN: reading it early or late spoils the result.
template <int COUNT>
static inline void start_copy(float* shared, const float* global) {
  require_aligned(shared, 4 * COUNT), require_aligned(global, 4 * COUNT);
  for (int k = 0; k < COUNT; ++k) {
    shared[k] = __builtin_nanf("");
    shim::queue_copy(shared + k, global[k]);
  }
}
using shim::commit_copies;
template <int PENDING>
static inline void await_copies() {
  shim::await_copies(PENDING);
}

namespace shim {

// Arguments arrive as the driver gets them, as untyped bytes; here their sizes are checked too.
struct Launch {
  Dim grid;
  unsigned threads, backwards, count;
  const void* const* arguments;
  const unsigned long* sizes;
};

template <typename... Parameters, std::size_t... I>
static const char* launch(void (*kernel)(Parameters...), const Launch& given,
                          std::index_sequence<I...>) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's arguments");
  if (given.count != sizeof...(I)) return "wrong number of arguments";
  if (((given.sizes[I] != sizeof(Parameters)) || ...)) return "an argument has the wrong size";
  static void (*const function)(Parameters...) = kernel;
  static const void* const* arguments;
  arguments = given.arguments;
  return run_grid(given.grid, given.threads, given.backwards,
                  [] { function(*(const Parameters*)arguments[I]...); });
}

template <typename... Parameters>
static const char* launch(void (*kernel)(Parameters...), const Launch& given) {
  return launch(kernel, given, std::index_sequence_for<Parameters...>{});
}

}  // namespace shim
