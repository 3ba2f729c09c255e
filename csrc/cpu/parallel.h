// Threads live for one call, so there is no pool for a fork to inherit or for PyTorch to clash
// with.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#endif

namespace fedserve {

// Linux often queues a new thread behind its parent, and a short call ends before it is moved.
inline void move_off_this_core([[maybe_unused]] std::vector<std::thread>& helpers) {
#ifdef __linux__
  cpu_set_t others;
  if (helpers.empty() || sched_getaffinity(0, sizeof others, &others) != 0) return;
  if (int core = sched_getcpu(); core >= 0) CPU_CLR(core, &others);
  for (std::thread& helper : helpers)
    pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);  // only a hint
#endif
}

// Runs tasks 0 to count − 1. Each thread calls make_worker() once and the result for every task
// it takes. The first exception stops the rest and is rethrown here.
template <class MakeWorker>
void run_tasks(std::size_t count, std::size_t threads, MakeWorker make_worker) {
  std::atomic<std::size_t> next{0};
  std::exception_ptr failure;
  std::once_flag failed;
  auto work = [&] {
    try {
      auto worker = make_worker();
      for (std::size_t task; (task = next++) < count;) worker(task);
    } catch (...) {
      next = count;
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  };

  // A helper must outlive its placing: for a thread that has ended, glibc would move the caller.
  std::mutex placing;
  std::unique_lock<std::mutex> unplaced(placing);
  auto help = [&] {
    work();
    std::lock_guard<std::mutex> placed(placing);
  };

  std::vector<std::thread> helpers;
  helpers.reserve(std::min(threads, count));
  try {
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(help);
  } catch (const std::system_error&) {
    // At the process's thread limit, those already started do the work.
  }
  move_off_this_core(helpers);
  unplaced.unlock();
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fedserve
