// Shared by every kernel. fedserve/kernels/cuda/catalogue.py puts ptx.cuh and this file in front
// of each .cu file, with the launch geometry as macros, so that CuPy's cache sees them all.

using Index = long long;

constexpr unsigned WHOLE_WARP = 0xffffffffu;

__device__ __forceinline__ float infinity() { return __int_as_float(0x7f800000); }

// Adds zero to `probe` if `value` is finite, and NaN if not: a check in one instruction.
__device__ __forceinline__ float probe_finite(float probe, float value) {
  return fmaf(value, 0.0f, probe);
}

__device__ __forceinline__ void report_non_finite(float probe, int* flag) {
  if (probe != probe) *flag = 1;
}

// Columns [column, column + WIDTH) of a row, in one load. They must be aligned to their size.
template <int WIDTH>
__device__ __forceinline__ void load_packed(const float* row, Index column, float (&to)[WIDTH]) {
  if constexpr (WIDTH == 4) {
    const float4 packed = __ldg((const float4*)(row + column));
    to[0] = packed.x, to[1] = packed.y, to[2] = packed.z, to[3] = packed.w;
  } else if constexpr (WIDTH == 2) {
    const float2 packed = __ldg((const float2*)(row + column));
    to[0] = packed.x, to[1] = packed.y;
  } else {
    to[0] = __ldg(row + column);
  }
}

// The same columns at any alignment; those from `d` on read as zero.
template <int WIDTH>
__device__ __forceinline__ void load_singly(const float* row, Index column, Index d,
                                            float (&to)[WIDTH]) {
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) to[k] = column + k < d ? __ldg(row + column + k) : 0.0f;
}

// Columns [column, column + 4) of BATCH rows; rows from `count` on are left as they are.
template <int BATCH>
__device__ __forceinline__ void load_rows(const float* const* rows, int count, Index column,
                                          Index d, bool aligned, float (&to)[BATCH][4]) {
  if (aligned && column + 4 <= d) {
#pragma unroll
    for (int row = 0; row < BATCH; ++row) {
      if (row < count) load_packed(rows[row], column, to[row]);
    }
  } else {
#pragma unroll
    for (int row = 0; row < BATCH; ++row) {
      if (row < count) load_singly(rows[row], column, d, to[row]);
    }
  }
}

// Rounds WIDTH results into a vector that starts on a 16-byte boundary.
template <int WIDTH>
__device__ __forceinline__ void store(float* out, Index column, Index d,
                                      const double (&values)[WIDTH]) {
  if (column + WIDTH > d) {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      if (column + k < d) out[column + k] = narrow(values[k]);
    }
  } else if constexpr (WIDTH == 4) {
    *(float4*)(out + column) =
        make_float4(narrow(values[0]), narrow(values[1]), narrow(values[2]), narrow(values[3]));
  } else if constexpr (WIDTH == 2) {
    *(float2*)(out + column) = make_float2(narrow(values[0]), narrow(values[1]));
  } else {
    out[column] = narrow(values[0]);
  }
}

// Every lane gets the sum over the warp, added in a fixed order.
__device__ __forceinline__ double warp_sum(double value) {
#pragma unroll
  for (int mask = 16; mask > 0; mask /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, mask);
  return value;
}
