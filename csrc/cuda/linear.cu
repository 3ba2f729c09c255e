// Kernels that stream the matrix once, four columns to a thread, and add in float64.

__global__ void __launch_bounds__(THREADS)
    weighted_sum(const float* const* rows, const double* weights, int n, Index d, int aligned,
                 float* out, int* non_finite) {
  const Index column = ((Index)blockIdx.x * THREADS + threadIdx.x) * 4;
  if (column >= d) return;
  double sums[4] = {};
  float probe = 0.0f;
  for (int first = 0; first < n; first += ROW_BATCH) {
    float values[ROW_BATCH][4] = {};
    load_rows(rows + first, n - first, column, d, aligned, values);
#pragma unroll
    for (int row = 0; row < ROW_BATCH; ++row) {
      const double weight = first + row < n ? weights[first + row] : 0.0;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        sums[k] = fma(weight, widen(values[row][k]), sums[k]);
        probe = probe_finite(probe, values[row][k]);
      }
    }
  }
  report_non_finite(probe, non_finite);
  store(out, column, d, sums);
}

// Each row's dot product with `vector`, or its squared distance from it (null: from the origin).
// Block (x, y) takes ROW_BATCH rows and `span` columns, and writes partial[row][y].
template <bool DISTANCE>
__global__ void __launch_bounds__(THREADS)
    row_sums(const float* const* rows, const float* vector, int n, Index d, Index span,
             int aligned, double* partial) {
  __shared__ double warp_sums[ROW_BATCH][THREADS / 32];
  const int first = blockIdx.x * ROW_BATCH;
  const Index begin = blockIdx.y * span, end = begin + span < d ? begin + span : d;
  double sums[ROW_BATCH] = {};
  for (Index column = begin + threadIdx.x * 4; column < end; column += THREADS * 4) {
    float other[1][4] = {}, values[ROW_BATCH][4] = {};
    load_rows(&vector, vector ? 1 : 0, column, d, aligned, other);
    load_rows(rows + first, n - first, column, d, aligned, values);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const double b = widen(other[0][k]);
#pragma unroll
      for (int row = 0; row < ROW_BATCH; ++row) {
        const double a = widen(values[row][k]);
        sums[row] = DISTANCE ? fma(a - b, a - b, sums[row]) : fma(a, b, sums[row]);
      }
    }
  }
#pragma unroll
  for (int row = 0; row < ROW_BATCH; ++row) {
    const double sum = warp_sum(sums[row]);
    if (threadIdx.x % 32 == 0) warp_sums[row][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  const int row = threadIdx.x;
  if (row < ROW_BATCH && first + row < n) {
    double sum = 0.0;
    for (int warp = 0; warp < THREADS / 32; ++warp) sum += warp_sums[row][warp];
    partial[(Index)(first + row) * gridDim.y + blockIdx.y] = sum;
  }
}

// out[i] = the sum of partial[i][0 .. parts), in a fixed order: a warp to each i.
__global__ void __launch_bounds__(THREADS)
    sum_parts(const double* partial, Index count, int parts, double* out) {
  const Index index = (Index)blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  if (index >= count) return;
  double sum = 0.0;
  for (int part = threadIdx.x % 32; part < parts; part += 32) sum += partial[index * parts + part];
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) out[index] = sum;
}

// Lowers *first to the smallest index that holds NaN or infinity.
__global__ void __launch_bounds__(THREADS)
    first_non_finite(const float* vector, Index d, int aligned, unsigned long long* first) {
  const Index stride = (Index)gridDim.x * THREADS * 4;
  for (Index column = ((Index)blockIdx.x * THREADS + threadIdx.x) * 4; column < d;
       column += stride) {
    float values[1][4] = {};
    load_rows(&vector, 1, column, d, aligned, values);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const float probe = probe_finite(0.0f, values[0][k]);
      if (probe != probe) {
        atomicMin(first, (unsigned long long)(column + k));
        return;
      }
    }
  }
}
