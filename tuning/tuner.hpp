// The whole of `moejit tune` but its command line: several layers in one budget, with journals, records and cubins.
#pragma once

#include "tuning/contest.hpp"
#include "tuning/record_file.hpp"

namespace moejit::tuning {

struct TuneJob {
  std::string name;
  std::vector<Spec> specs;  ///< Equally fast. The first is timed, and all get its records
  int max_tokens = 0;
  double weight = 1;                    ///< Its share of the budget, beside the others'
  std::vector<double> expert_shares{};  ///< Recorded routing; else uniform and skewed routing are timed
};

struct TunePlan {
  std::vector<TuneJob> jobs;
  Effort effort = Effort::full;
  double budget_seconds = 60;  ///< For all the jobs, and for a killed run and its resumption together
  Clock::time_point start = Clock::now();
  double hang_seconds = ContestOptions{}.hang_seconds;
  Generate generate = codegen::generate;
  std::function<void(std::string_view)> progress = [](std::string_view) {};
};

/// A report for each job, as docs/tuning.md describes them. A job that fails has an "error" and stores nothing, and the
/// others go on. The device's context must be current, and `settings` must have a writable cache.
[[nodiscard]] Json tune(const runtime::Device& device, const runtime::Settings& settings, const TunePlan& plan,
                        Watch& watch);

}  // namespace moejit::tuning
