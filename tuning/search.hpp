// Which candidate to try next, and which one wins. Nothing here touches a GPU or a clock of its own.
#pragma once

#include <functional>
#include <span>
#include <vector>

namespace moejit::tuning {

/// One candidate of one token range. Rank 0 is the default.
struct Trial {
  int range = 0;
  int rank = 0;
};

struct Trials {
  /// Whether its compile has ended, well or badly. Never blocks.
  std::function<bool(Trial)> is_ready;
  /// Whether it compiled, ran and gave the right result.
  std::function<bool(Trial)> check;
  /// Microseconds a call. A first reading above `cutoff_us` may be returned as it is.
  std::function<double(Trial, double cutoff_us)> time;
  /// Gives the compilers a moment.
  std::function<void()> wait;
  std::function<double()> seconds;
};

struct Verdict {
  int rank = 0;
  double default_us = 0;  ///< 0 if the default was not timed
  double best_us = 0;     ///< 0 if nothing was timed
  int tried = 0;
};

/// One verdict for each range, of which `candidates` gives the number of candidates. The search ends when `seconds()`
/// reaches `deadline`, or at worst a tenth of it and one trial later.
[[nodiscard]] std::vector<Verdict> search(std::span<const int> candidates, const Trials& trials, double deadline);

}  // namespace moejit::tuning
