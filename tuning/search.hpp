// Which config to try next, which one wins each range, and where one hands over to the next.
#pragma once

#include <functional>

#include "tuning/record.hpp"
#include "tuning/standing.hpp"

namespace moejit::tuning {

struct Verdict {
  Record record;
  Reading untuned{};  ///< Both are 0 where nothing was timed
  Reading tuned{};
  codegen::Config fastest{};  ///< By however little, so it need not be the record's
};

using OnOutcome = std::function<void(const Outcome&)>;

/// Ranges beyond this many tokens are not timed: every expert has many full tiles, and the ranking stays put.
[[nodiscard]] int most_timed_tokens(const Spec& spec);

/// Those of the ranges that are timed, each with the config that `recorded` gives it.
[[nodiscard]] std::vector<Standing> open_standings(const Spec& spec, const codegen::Target& target,
                                                   std::span<const Record> recorded, Effort effort);

/// Gives each outcome to its range.
void resume(std::span<Standing> ranges, std::span<const Outcome> outcomes);

/// One verdict for each range. It ends when nothing is left to try, or at most one round of timings after
/// `trials.seconds()` reaches `deadline`. A range that it could not settle by then has a record with no candidates.
/// Throws Fault::internal if all that a range tried failed: a result that is known to be wrong must not be served.
[[nodiscard]] std::vector<Verdict> search(std::span<Standing> ranges, Trials& trials, double deadline,
                                          const OnOutcome& on_outcome);

/// The record for any range, timed or not.
[[nodiscard]] Record record_for(std::span<const Verdict> verdicts, const Spec& spec, const codegen::Target& target,
                                int tokens);

}  // namespace moejit::tuning
