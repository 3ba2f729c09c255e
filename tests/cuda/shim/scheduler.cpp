// A warp runs alone until it reaches a barrier, and a lane alone until it reaches a shuffle: the
// least convenient schedule that CUDA allows. This file is built without sanitizers.
#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

Dim threadIdx, blockIdx, gridDim;

namespace shim {
namespace {

constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 128 << 10;
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE, STATES };

struct Copy {
  float* target;
  float value;
  int group;
};

struct Fiber {
  void* context[5];
  bool started;
  State state;
  unsigned long long sent, received;
  int mask, groups;
  std::vector<Copy> copies;
};

Fiber fibers[MAX_THREADS];
void* scheduler[5];
void (*body)();
const char* failure;

// The builtins save three registers and, unlike swapcontext, make no system call.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void yield(State state) {
  fibers[threadIdx.x].state = state;
  if (!__builtin_setjmp(fibers[threadIdx.x].context)) jump(scheduler);
}

void live() {
  for (;;) {
    body();
    yield(DONE);
  }
}

__attribute__((noipa)) void start(Fiber& fiber) {
  ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack.ss_sp =
      mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  entry.uc_stack.ss_size = STACK_BYTES - threadIdx.x % 64 * 576;  // staggered, for the caches
  makecontext(&entry, live, 0);
  fiber.started = true;
  setcontext(&entry);
}

__attribute__((noipa)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].started) jump(fibers[thread].context);
  start(fibers[thread]);
}

unsigned in_order(unsigned index, unsigned count, bool backwards) {
  return backwards ? count - 1 - index : index;
}

// Until every lane is at a barrier or done. Returns how many are done.
unsigned run_warp(unsigned first, bool backwards) {
  Fiber* lanes = fibers + first;
  while (!failure) {
    unsigned counts[STATES] = {};
    for (unsigned index = 0; index < 32; ++index) {
      const unsigned lane = in_order(index, 32, backwards);
      resume(first + lane);
      ++counts[lanes[lane].state];
    }
    if (counts[AT_SHUFFLE] == 0) return counts[DONE];
    if (counts[AT_SHUFFLE] < 32) fault("a shuffle that part of the warp never reaches");
    for (int lane = 0; lane < 32; ++lane) {
      lanes[lane].received = lanes[lane ^ lanes[lane].mask].sent;
    }
  }
  return 0;
}

void run_block(unsigned threads, bool backwards) {
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].copies.clear();
  for (unsigned done = 0; done < threads && !failure;) {
    for (unsigned warp = 0; warp < threads / 32; ++warp) {
      done += run_warp(32 * in_order(warp, threads / 32, backwards), backwards);
    }
    if (done > 0 && done < threads) fault("a barrier that part of the block never reaches");
  }
}

}  // namespace

const char* run_grid(Dim grid, unsigned threads, bool backwards, void (*thread)()) {
  if (threads == 0 || threads % 32 || threads > MAX_THREADS) return "invalid block size";
  if (grid.x == 0 || grid.x >= 1u << 31 || grid.y == 0 || grid.y > 65535) return "invalid grid";
  failure = nullptr;
  body = thread;
  gridDim = grid;
  for (unsigned y = 0; y < grid.y; ++y) {
    for (unsigned x = 0; x < grid.x && !failure; ++x) {
      blockIdx = {in_order(x, grid.x, backwards), in_order(y, grid.y, backwards)};
      run_block(threads, backwards);
    }
  }
  if (failure) {
    for (Fiber& fiber : fibers) fiber.started = false;  // abandoned in mid-kernel
  }
  return failure;
}

void barrier() { yield(AT_BARRIER); }

unsigned long long shuffle_xor(unsigned long long value, int mask) {
  fibers[threadIdx.x].sent = value;
  fibers[threadIdx.x].mask = mask;
  yield(AT_SHUFFLE);
  return fibers[threadIdx.x].received;
}

void fault(const char* what) {
  if (!failure) failure = what;
}

void queue_copy(float* target, float value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.copies.push_back({target, value, fiber.groups});
}

void commit_copies() { ++fibers[threadIdx.x].groups; }

void await_copies(int pending) {
  Fiber& fiber = fibers[threadIdx.x];
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group < fiber.groups - pending; ++copy) {
    *copy->target = copy->value;
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

}  // namespace shim
