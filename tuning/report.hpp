// A search's results for one token range, as `moejit tune --json` prints them.
#pragma once

#include "tuning/record_file.hpp"
#include "tuning/search.hpp"

namespace moejit::tuning {

[[nodiscard]] Json range_report(const Standing& range, const Verdict& verdict, double limit_us);

/// Times the default, the search's choice and the grid's fastest in turns, afresh. Null if the deadline came first.
[[nodiscard]] Json comparison_report(Trials& trials, const Standing& grid, const Verdict& searched, const Verdict& best,
                                     double deadline);

}  // namespace moejit::tuning
