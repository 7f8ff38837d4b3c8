// How many compiles can run at once, and running them.
#pragma once

#include <filesystem>
#include <functional>

namespace moejit::runtime {

/// Those that this process may run on, or fewer where its container has a CPU quota.
[[nodiscard]] std::size_t usable_cores(const std::filesystem::path& cgroup = "/sys/fs/cgroup");

/// Starts `task(0)` to `task(count - 1)` in order. Quick tasks, such as hits, need only one thread. None may throw.
void on_all_cores(std::size_t count, const std::function<void(std::size_t)>& task);

}  // namespace moejit::runtime
