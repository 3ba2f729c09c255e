// Runs a grid on one host thread, each CUDA thread as a fiber. For tests only.
#pragma once

struct Dim {
  unsigned x, y;
};
extern Dim threadIdx, blockIdx, gridDim;

namespace shim {

// Returns null, or what the kernel did wrong. `backwards` reverses the order of blocks, warps
// and lanes, so that a result that depends on that order (a race) differs between launches.
const char* run_grid(Dim grid, unsigned threads, bool backwards, void (*thread)());

void barrier();
unsigned long long shuffle_xor(unsigned long long value, int mask);
void fault(const char* what);

// Asynchronous copies land as late as a GPU may let them: when they are waited for.
void queue_copy(float* target, float value);
void commit_copies();
void await_copies(int pending);

}  // namespace shim
