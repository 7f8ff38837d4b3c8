#include "tuning/search.hpp"

#include <algorithm>
#include <limits>

namespace moejit::tuning {
namespace {

constexpr double no_cutoff = std::numeric_limits<double>::infinity();
constexpr double hopeless = 1.25;  // Of the best time so far

// A challenger needs `clear_win` in every one of the final rounds, or `rout` in the first two.
constexpr int final_rounds = 5;
constexpr double clear_win = 0.98;
constexpr double rout = 0.9;
// Time is set aside for the finals, but the last trial may overrun, and a final that is cut short wastes its search.
constexpr double grace = 1.1;

struct Standing {
  int index = 0;
  int candidates = 0;
  Verdict verdict;
  double spent_seconds = 0;
  double timing_seconds = 0;  // What timing the best candidate took

  [[nodiscard]] Trial next() const { return {index, verdict.tried}; }
  [[nodiscard]] bool has_next() const { return verdict.tried < candidates; }
  [[nodiscard]] bool needs_final() const { return verdict.best_us < clear_win * verdict.default_us; }
  [[nodiscard]] double final_seconds() const {
    if (!needs_final()) return 0;
    return 2 * timing_seconds * (verdict.best_us < rout * verdict.default_us ? 2 : final_rounds);
  }
};

void try_next(Standing& range, const Trials& trials) {
  Verdict& verdict = range.verdict;
  const Trial trial = range.next();
  const double start = trials.seconds();
  ++verdict.tried;
  if (trials.check(trial)) {
    const bool first = verdict.best_us == 0;
    const double checked = trials.seconds();
    const double us = trials.time(trial, first ? no_cutoff : hopeless * verdict.best_us);
    if (trial.rank == 0) verdict.default_us = us;
    if (first || us < verdict.best_us) {
      verdict.rank = trial.rank;
      verdict.best_us = us;
      range.timing_seconds = trials.seconds() - checked;
    }
  }
  range.spent_seconds += trials.seconds() - start;
}

// The best of many noisy readings flatters its candidate, so it has to win again beside the default.
bool wins_final(Standing& range, const Trials& trials, double deadline) {
  Verdict& verdict = range.verdict;
  double worst_ratio = 0;
  for (int round = 1; round <= final_rounds; ++round) {
    if (trials.seconds() > deadline) return false;
    verdict.default_us = trials.time({range.index, 0}, no_cutoff);
    verdict.best_us = trials.time({range.index, verdict.rank}, no_cutoff);
    worst_ratio = std::max(worst_ratio, verdict.best_us / verdict.default_us);
    if (worst_ratio > clear_win) return false;
    if (round >= 2 && worst_ratio < rout) break;
  }
  return true;
}

}  // namespace

std::vector<Verdict> search(std::span<const int> candidates, const Trials& trials, double deadline) {
  std::vector<Standing> ranges;
  for (const int count : candidates) {
    ranges.push_back({.index = static_cast<int>(ranges.size()), .candidates = count, .verdict = {}});
  }

  // The range that has had the least time goes next, so that one with slow calls cannot starve the others.
  while (std::ranges::any_of(ranges, &Standing::has_next)) {
    double reserved = 0;
    Standing* neediest = nullptr;
    for (Standing& range : ranges) {
      reserved += 1.25 * range.final_seconds();
      if (!range.has_next() || !trials.is_ready(range.next())) continue;
      if (neediest == nullptr || range.spent_seconds < neediest->spent_seconds) neediest = &range;
    }
    if (trials.seconds() + reserved >= deadline) break;
    if (neediest == nullptr) {
      trials.wait();
    } else {
      try_next(*neediest, trials);
    }
  }

  std::vector<Verdict> verdicts;
  for (Standing& range : ranges) {
    Verdict& verdict = range.verdict;
    const bool default_is_right = verdict.default_us > 0;
    if (default_is_right && !(range.needs_final() && wins_final(range, trials, deadline * grace))) {
      verdict.rank = 0;
      verdict.best_us = verdict.default_us;
    }
    verdicts.push_back(verdict);
  }
  return verdicts;
}

}  // namespace moejit::tuning
