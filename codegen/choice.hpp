// Which configs to use, or to try, for a token count.
#pragma once

#include <vector>

#include "codegen/config.hpp"

namespace moejit::codegen {

/// A plan has one config for each range of token counts. These are the ranges' upper ends, ascending. They do not
/// depend on `max_tokens`, so plans share records and cubins; the last is at least `max_tokens`.
[[nodiscard]] std::vector<int> token_ranges(int max_tokens);

/// Always legal for a buildable spec.
[[nodiscard]] Config default_config(const Spec& spec, const Target& target, int tokens);

/// Legal configs worth timing: the default first, then the likeliest to beat it.
[[nodiscard]] std::vector<Config> candidate_configs(const Spec& spec, const Target& target, int tokens);

}  // namespace moejit::codegen
