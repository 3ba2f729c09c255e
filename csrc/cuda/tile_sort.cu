// Order statistics of any number of rows that fits in shared memory. A block sorts an n by width
// tile, width being a power of two, with a bitonic network whose comparators all point upwards:
// those that reach past row n are left out, so n needs no padding.

struct TileRange {
  float* out;
  int start, stop;  // start < 0: the `stop` values nearest the median
};

struct TileJob {
  TileRange ranges[MAX_RANGES];
};

// The first of the `keep` consecutive sorted values nearest the median; ties go to the smaller.
__device__ __forceinline__ int window_start(const float* sorted, int stride, int n, int keep) {
  // Measured from the two middle values: the same order, with no rounded median in between.
  const double lower = widen(sorted[(n - 1) / 2 * stride]), upper = widen(sorted[n / 2 * stride]);
  int low = 0, high = n - keep;
  while (low < high) {
    const int middle = (low + high) / 2;
    const double below = lower - widen(sorted[middle * stride]);
    const double above = widen(sorted[(middle + keep) * stride]) - upper;
    if (below > above) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

__global__ void __launch_bounds__(THREADS)
    tile_means(const __grid_constant__ TileJob job, const float* const* rows, int n, Index d,
               int width, int range_count, int* non_finite) {
  __shared__ float tile[SORT_TILE];
  __shared__ double partial[THREADS];
  // `parts` threads share a column.
  const int offset = threadIdx.x % width, part = threadIdx.x / width, parts = THREADS / width;
  const Index column = (Index)blockIdx.x * width + offset;
  float* values = tile + offset;

  float probe = 0.0f;
#pragma unroll 4
  for (int row = part; row < n; row += parts) {
    const float value = column < d ? __ldg(rows[row] + column) : 0.0f;
    probe = probe_finite(probe, value);
    values[row * width] = value;
  }
  report_non_finite(probe, non_finite);
  __syncthreads();

  for (int half = 1; half < n; half *= 2) {
    for (int gap = half; gap > 0; gap /= 2) {
      // A merge starts by comparing mirror images.
      const int flip = gap == half ? 2 * gap - 1 : gap;
      for (int pair = part;; pair += parts) {
        const int low = 2 * pair - (pair & (gap - 1)), high = low ^ flip;
        if (low >= n) break;
        if (high >= n) continue;
        const float a = values[low * width], b = values[high * width];
        values[low * width] = smaller(a, b);
        values[high * width] = larger(a, b);
      }
      __syncthreads();
    }
  }

  for (int index = 0; index < range_count; ++index) {
    const TileRange range = job.ranges[index];
    const int start = range.start < 0 ? window_start(values, width, n, range.stop) : range.start;
    const int count = range.start < 0 ? range.stop : range.stop - range.start;
    double sum = 0.0;
    for (int rank = part; rank < count; rank += parts) sum += widen(values[(start + rank) * width]);
    partial[threadIdx.x] = sum;
    __syncthreads();
    if (part == 0 && column < d) {
      for (int other = 1; other < parts; ++other) sum += partial[other * width + offset];
      range.out[column] = narrow(sum / count);
    }
    __syncthreads();
  }
}
