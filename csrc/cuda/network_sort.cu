// Order statistics of up to N rows. A thread holds WIDTH whole columns in registers and sorts each
// with Batcher's merge-exchange network, so the matrix is read once, coalesced, and nothing else
// touches memory. Rows past n are +infinity and stay at the end.

template <int N>
struct Network {
  int size = 0;
  unsigned char low[12 * N] = {}, high[12 * N] = {};
};

template <int N>
__device__ constexpr Network<N> merge_exchange() {
  Network<N> network;
  int top = 1;
  while (2 * top < N) top *= 2;
  for (int bit = top; bit > 0; bit /= 2) {
    for (int span = 2 * top, gap = bit, side = 0; span > bit; span /= 2) {
      for (int i = 0; i + gap < N; ++i) {
        if ((i & bit) != side) continue;
        network.low[network.size] = i;
        network.high[network.size++] = i + gap;
      }
      gap = span / 2 - bit;
      side = bit;
    }
  }
  return network;
}

struct RankRange {
  float* out;
  double scale;  // 1 / (stop - start)
  int start, stop;
};

// Passed by value: row addresses then come from the constant bank, with no load to wait for.
template <int N>
struct SortJob {
  const float* rows[N];
  double weights[N];
  RankRange ranges[MAX_RANGES];
};

// Writes the mean of each range of sorted ranks and, if `weighted` is not null, the weighted sum.
template <int N, int WIDTH>
__global__ void __launch_bounds__(NETWORK_THREADS)
    network_means(const __grid_constant__ SortJob<N> job, int n, Index d, int aligned,
                  int range_count, float* weighted, int* non_finite) {
  const Index column = ((Index)blockIdx.x * NETWORK_THREADS + threadIdx.x) * WIDTH;
  if (column >= d) return;

  // All loads are issued before the first value is used.
  float values[N][WIDTH] = {};
  if (WIDTH == 1 || (aligned && column + WIDTH <= d)) {
#pragma unroll
    for (int row = 0; row < N; ++row) {
      if (row < n) load_packed(job.rows[row], column, values[row]);
    }
  } else {
#pragma unroll
    for (int row = 0; row < N; ++row) {
      if (row < n) load_singly(job.rows[row], column, d, values[row]);
    }
  }

  if (N <= MAX_WEIGHTED_NETWORK && weighted) {
    double sums[WIDTH] = {};
#pragma unroll
    for (int row = 0; row < N; ++row) {
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) {
        sums[k] = fma(job.weights[row], widen(values[row][k]), sums[k]);
      }
    }
    store(weighted, column, d, sums);
  }

  float probe = 0.0f;
#pragma unroll
  for (int row = 0; row < N; ++row) {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      probe = probe_finite(probe, values[row][k]);
      if (row >= n) values[row][k] = infinity();
    }
  }
  report_non_finite(probe, non_finite);

  constexpr Network<N> network = merge_exchange<N>();
#pragma unroll
  for (int step = 0; step < network.size; ++step) {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      const float a = values[network.low[step]][k], b = values[network.high[step]][k];
      values[network.low[step]][k] = smaller(a, b);
      values[network.high[step]][k] = larger(a, b);
    }
  }

#pragma unroll 1
  for (int index = 0; index < range_count; ++index) {
    const RankRange range = job.ranges[index];
    double sums[WIDTH] = {};
#pragma unroll
    for (int rank = 0; rank < N; ++rank) {
      if (rank >= range.start && rank < range.stop) {
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) sums[k] += widen(values[rank][k]);
      }
    }
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) sums[k] *= range.scale;
    store(range.out, column, d, sums);
  }
}
