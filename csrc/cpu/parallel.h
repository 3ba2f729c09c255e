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

namespace fedserve {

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

  std::vector<std::thread> helpers;
  helpers.reserve(std::min(threads, count));
  try {
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // At the process's thread limit, those already started do the work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace fedserve
