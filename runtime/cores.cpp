#include "runtime/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <future>
#include <thread>
#include <vector>

namespace moejit::runtime {
namespace {

/// NVRTC parses one source at a time, under a lock, and each takes longer than this. So threads that start this far
/// apart lose nothing, and they queue in order: started together, the slowest kernel could be parsed last.
constexpr std::chrono::milliseconds thread_spacing(15);

}  // namespace

std::size_t usable_cores(const std::filesystem::path& cgroup) {
  cpu_set_t set;
  const long cores =
      ::sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : std::thread::hardware_concurrency();
  // Without a quota, cgroup v2 writes "max" and v1 writes -1.
  long quota = 0;
  long period = 0;
  std::ifstream(cgroup / "cpu.max") >> quota >> period;
  std::ifstream(cgroup / "cpu/cpu.cfs_quota_us") >> quota;
  std::ifstream(cgroup / "cpu/cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? std::min(cores, (quota + period - 1) / period) : cores;
}

void on_all_cores(std::size_t count, const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next = 0;
  std::promise<void> last_started;
  const std::future<void> all_started = last_started.get_future();
  const auto work = [&] {
    for (std::size_t index = next++; index < count; index = next++) {
      if (index + 1 == count) last_started.set_value();
      task(index);
    }
  };
  std::vector<std::jthread> helpers;
  try {
    for (std::size_t threads = std::min(count, usable_cores()); threads > 1; --threads) {
      helpers.emplace_back(work);
      if (all_started.wait_for(thread_spacing) == std::future_status::ready) break;
    }
  } catch (const std::system_error&) {
    // A container may limit threads; those that started do all the work.
  }
  work();
}

}  // namespace moejit::runtime
