// Squared distances (from direct differences, so nothing cancels) or dot products of all pairs.
//
// Rows come in groups of 8 and panels of 16. Block (x, y) takes the two panels of job x, or the
// only panel, over `span` columns, and streams them through a three-stage pipeline of shared
// tiles. Each warp owns one 8 by 8 block of pairs in registers, with its lanes side by side on the
// columns. Every pair is summed in the same order, so equal rows give equal results.

constexpr int TILES_PER_FLUSH = 32;  // at most 128 terms meet in float32

template <typename Real>
__device__ __forceinline__ Real as_real(float value) {
  if constexpr (sizeof(Real) == 8) {
    return widen(value);
  } else {
    return value;
  }
}

template <bool DISTANCE, typename Real>
__device__ __forceinline__ void add_term(Real& sum, Real a, Real b) {
  if constexpr (DISTANCE) a = b = a - b;
  if constexpr (sizeof(Real) == 8) {
    sum = fma(a, b, sum);
  } else {
    sum = fmaf(a, b, sum);
  }
}

// Two adjacent columns of a group's rows.
template <typename Real, int COLUMNS>
__device__ __forceinline__ void read_group(const float* corner, Real (&to)[8][2]) {
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    const float2 packed = *(const float2*)(corner + row * COLUMNS);
    to[row][0] = as_real<Real>(packed.x), to[row][1] = as_real<Real>(packed.y);
  }
}

// Across groups a and b, slot 8i + j is (a + i, b + j).
template <bool DISTANCE, int COLUMNS, typename Real, int SLOTS>
__device__ __forceinline__ void add_across(const float* a, const float* b, Real (&sums)[SLOTS]) {
  Real left[8][2], right[8][2];
  read_group<Real, COLUMNS>(a, left);
  read_group<Real, COLUMNS>(b, right);
#pragma unroll
  for (int slot = 0; slot < 64; ++slot) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      add_term<DISTANCE>(sums[slot], left[slot / 8][k], right[slot % 8][k]);
    }
  }
}

// Within groups a and b, slot 8i + j is (a + i, a + j) if i <= j and (b + i, b + j) if not;
// slot 64 + i is (b + i, b + i). Distances leave the diagonals alone.
template <bool DISTANCE, int COLUMNS, typename Real, int SLOTS>
__device__ __forceinline__ void add_within(const float* a, const float* b, Real (&sums)[SLOTS]) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    Real rows[8][2];
    read_group<Real, COLUMNS>(side ? b : a, rows);
#pragma unroll
    for (int pair = 0; pair < 64; ++pair) {
      const int i = pair / 8, j = pair % 8;
      if (i > j || (DISTANCE && i == j)) continue;
      const int slot = side == 0 ? pair : i == j ? 64 + i : 8 * j + i;
#pragma unroll
      for (int k = 0; k < 2; ++k) add_term<DISTANCE>(sums[slot], rows[i][k], rows[j][k]);
    }
  }
}

// Sums 32 slots over the warp, leaving slot `lane` in each lane: 31 shuffles instead of 160.
template <int COUNT, typename Real>
__device__ __forceinline__ Real fold(const Real (&sums)[COUNT], int lane) {
  if constexpr (COUNT == 1) {
    return sums[0];
  } else {
    constexpr int HALF = COUNT / 2;
    const bool upper = lane & HALF;
    Real kept[HALF];
#pragma unroll
    for (int slot = 0; slot < HALF; ++slot) {
      const Real low = sums[slot], high = sums[slot + HALF];
      kept[slot] = (upper ? high : low) + __shfl_xor_sync(WHOLE_WARP, upper ? low : high, HALF);
    }
    return fold(kept, lane);
  }
}

// Moves the warp's sums to float64: totals[chunk] gains slot 32 * chunk + lane.
template <typename Real, int SLOTS, int CHUNKS>
__device__ __forceinline__ void flush(Real (&sums)[SLOTS], double (&totals)[CHUNKS], int lane) {
#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    Real batch[32] = {};
#pragma unroll
    for (int slot = 32 * chunk; slot < 32 * chunk + 32 && slot < SLOTS; ++slot) {
      batch[slot % 32] = sums[slot];
      sums[slot] = 0;
    }
    totals[chunk] += fold(batch, lane);
  }
}

// One thread's share of a tile: every SHARERS-th piece of one row. `left` columns remain.
template <int COLUMNS, int SHARERS>
__device__ __forceinline__ void stage_row(float* to, const float* from, Index left, int sharer) {
  if (left >= COLUMNS && (unsigned long long)from % 16 == 0) {
#pragma unroll
    for (int piece = 0; piece < COLUMNS; piece += 4 * SHARERS) {
      start_copy<4>(to + piece + 4 * sharer, from + piece + 4 * sharer);
    }
  } else if (left >= COLUMNS) {
#pragma unroll
    for (int piece = 0; piece < COLUMNS; piece += SHARERS) {
      start_copy<1>(to + piece + sharer, from + piece + sharer);
    }
  } else {
#pragma unroll 1
    for (int column = sharer; column < COLUMNS; column += SHARERS) {
      to[column] = column < left ? __ldg(from + column) : 0.0f;
    }
  }
}

// Writes partial[i * n + j][part] for i <= j. Rows past n are never staged: the slots that use
// them hold rubbish and are dropped. A job (2k, 2k + 1) also covers the pairs inside its panels.
// Null `jobs` stands for the one job (0, 1).
template <typename Real, bool DISTANCE, int PANELS>
__global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 2 : 1)
    pair_sums(const float* const* rows, const int* jobs, int n, Index d, Index span,
              double* partial) {
  constexpr int STAGES = 3;
  constexpr int ROWS = 16 * PANELS, COLUMNS = PAIR_TILE / ROWS, SHARERS = THREADS / ROWS;
  // One panel has two blocks of pairs for eight warps, so these split the columns four ways.
  constexpr int SLICES = PANELS == 1 ? 4 : 1, SLICE = COLUMNS / SLICES;
  constexpr int SLOTS = DISTANCE ? 64 : 72, CHUNKS = (SLOTS + 31) / 32;
  __shared__ __align__(16) float tiles[STAGES][PAIR_TILE];

  const int panel_a = PANELS == 2 && jobs ? jobs[2 * blockIdx.x] : 0;
  const int panel_b = PANELS == 2 && jobs ? jobs[2 * blockIdx.x + 1] : 1;
  const auto matrix_row = [=](int staged) {
    return 16 * (staged < 16 ? panel_a : panel_b) + staged % 16;
  };

  // Tasks 0 to 3 lie across the panels; 4 and 5 inside the first, 6 and 7 inside the second.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slice = warp % SLICES;
  const int task = PANELS == 1 ? 4 + warp / SLICES : warp;
  const bool within = task >= 4 && task % 2 == 1;
  const int a = task < 4 ? task / 2 * 8 : (task - 4) / 2 * 16;
  const int b = task < 4 ? 16 + task % 2 * 8 : a + 8;
  const bool busy =
      (task < 4 || (panel_a ^ panel_b) == 1) && matrix_row(within ? a : b) < n;

  const Index begin = blockIdx.y * span, length = begin + span < d ? span : d - begin;
  const int tile_count = (int)((length + COLUMNS - 1) / COLUMNS);
  const int staged = threadIdx.x / SHARERS;
  const float* source = matrix_row(staged) < n ? rows[matrix_row(staged)] + begin : nullptr;
  const auto stage = [&](int tile) {
    if (source && tile < tile_count) {
      const Index column = (Index)tile * COLUMNS;
      stage_row<COLUMNS, SHARERS>(tiles[tile % STAGES] + staged * COLUMNS, source + column,
                                  length - column, threadIdx.x % SHARERS);
    }
    commit_copies();
  };

  Real sums[SLOTS] = {};
  double totals[CHUNKS] = {};
  for (int tile = 0; tile < STAGES - 1; ++tile) stage(tile);
  for (int tile = 0; tile < tile_count; ++tile) {
    await_copies<STAGES - 2>();
    __syncthreads();  // this tile has landed, and everyone has left the one before
    stage(tile + STAGES - 1);
    if (!busy) continue;
    const float* corner = tiles[tile % STAGES] + slice * SLICE + 2 * lane;
#pragma unroll 1
    for (int column = 0; column < SLICE; column += 64) {
      const float *left = corner + column + a * COLUMNS, *right = corner + column + b * COLUMNS;
      if (within) {
        add_within<DISTANCE, COLUMNS>(left, right, sums);
      } else {
        add_across<DISTANCE, COLUMNS>(left, right, sums);
      }
    }
    if ((tile + 1) % TILES_PER_FLUSH == 0 || tile + 1 == tile_count) flush(sums, totals, lane);
  }
  if (!busy) return;

#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    const int slot = 32 * chunk + lane, i = slot / 8, j = slot % 8;
    if (slot >= (within ? SLOTS : 64)) continue;
    const bool in_b = within && i > j;
    const int first = matrix_row(in_b ? b + j : a + i);
    const int second = matrix_row(in_b ? b + (i < 8 ? i : j) : (within ? a : b) + j);
    if (second < n) {
      partial[(((Index)first * n + second) * gridDim.y + blockIdx.y) * SLICES + slice] =
          totals[chunk];
    }
  }
}

// For up to N rows, so few that every pair fits in one thread's registers and no tile is needed.
// Writes partial[i * n + j][part] for i <= j, with a part for each warp.
template <bool DISTANCE, int N, int RESIDENT>
__global__ void __launch_bounds__(NETWORK_THREADS, RESIDENT)
    few_pair_sums(const float* const* rows, int n, Index d, Index span, int aligned,
                  double* partial) {
  constexpr int SLOTS = N * (N + 1) / 2, CHUNKS = (SLOTS + 31) / 32;  // j(j + 1) / 2 + i is (i, j)
  constexpr int STEP = 4 * NETWORK_THREADS, WARPS = NETWORK_THREADS / 32;
  const int lane = threadIdx.x % 32;
  const Index begin = blockIdx.y * span, length = begin + span < d ? span : d - begin;
  const int steps = (int)((length + STEP - 1) / STEP);
  float sums[SLOTS] = {};
  double totals[CHUNKS] = {};
  for (int step = 0; step < steps; ++step) {
    float values[N][4] = {};
    load_rows(rows, n, begin + (Index)step * STEP + 4 * threadIdx.x, d, aligned, values);
#pragma unroll
    for (int pair = 0; pair < N * N; ++pair) {
      const int i = pair % N, j = pair / N;
      if (i > j || (DISTANCE && i == j)) continue;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        add_term<DISTANCE>(sums[j * (j + 1) / 2 + i], values[i][k], values[j][k]);
      }
    }
    if ((step + 1) % TILES_PER_FLUSH == 0 || step + 1 == steps) flush(sums, totals, lane);
  }

#pragma unroll
  for (int chunk = 0; chunk < CHUNKS; ++chunk) {
    int i = 32 * chunk + lane, j = 0;
    while (i > j) i -= ++j;
    if (j < n) {
      partial[((Index)(i * n + j) * gridDim.y + blockIdx.y) * WARPS + threadIdx.x / 32] =
          totals[chunk];
    }
  }
}
