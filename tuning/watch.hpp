// A kernel that faults or hangs takes its process's CUDA context with it, so a search runs in a child process.
#pragma once

#include <sys/types.h>

#include <array>
#include <functional>

#include "cache/log.hpp"
#include "tuning/journal.hpp"

namespace moejit::tuning {

/// The child's side: it says which trial is on the GPU.
class Watch {
 public:
  /// Where a trial that ends the child is noted as failed.
  void note_losses_in(const Journal& journal);
  /// The child is ended if `end` does not follow within `seconds`.
  void begin(const Trial& trial, double seconds);
  void end();
  /// Ends the child at once, and blames the trial that has begun.
  [[noreturn]] void lose(std::string_view reason);

 private:
  friend int run_watched(const std::function<int(Watch&)>& work, const Log& log);

  [[noreturn]] void run(const std::function<int(Watch&)>& work);
  /// Empty unless a child that ended with this wait status was ended by its trial.
  [[nodiscard]] std::string fault_of(int status) const;

  // The whole object lies in memory that both processes share.
  std::array<char, 4096> journal_{};
  std::array<char, 8192> reason_{};
  Trial trial_;
  double limit_seconds_ = 0;  // 0 between trials
};

/// As fork, but the child is killed when the calling thread ends.
[[nodiscard]] pid_t fork_follower();

/// Runs `work` in a child process, and again in a new one each time that a trial ends it. Returns its exit status, and
/// throws what it throws. The child never outlives the caller, which must have one thread and must not have used CUDA.
[[nodiscard]] int run_watched(const std::function<int(Watch&)>& work, const Log& log);

/// The one wording for a trial that failed.
void warn_of_failure(const Log& log, const Outcome& outcome);

}  // namespace moejit::tuning
