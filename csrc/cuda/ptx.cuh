// The few instructions that are written in PTX. The tests' host shim has its own versions.
#ifdef __CUDA_ARCH__

// CuPy always compiles with -ftz=true. These four keep subnormal values all the same.
__device__ __forceinline__ float smaller(float a, float b) {
  float result;
  asm("min.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float larger(float a, float b) {
  float result;
  asm("max.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Volatile, or the compiler widens whole sorted columns ahead of time at twice the registers.
__device__ __forceinline__ double widen(float value) {
  double result;
  asm volatile("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
  return result;
}

__device__ __forceinline__ float narrow(double value) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
  return result;
}

// Starts a copy of COUNT (1 or 4) floats, aligned to their size, from global to shared memory.
// Cards before Ampere copy at once.
template <int COUNT>
__device__ __forceinline__ void start_copy(float* shared, const float* global) {
#if __CUDA_ARCH__ >= 800
  const unsigned target = (unsigned)__cvta_generic_to_shared(shared);
  const unsigned long long source = __cvta_generic_to_global(global);
  if constexpr (COUNT == 4) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
  }
#else
  if constexpr (COUNT == 4) {
    *(float4*)shared = __ldg((const float4*)global);
  } else {
    *shared = __ldg(global);
  }
#endif
}

// Closes this thread's current group of copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's newest groups are unfinished.
template <int PENDING>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#endif
