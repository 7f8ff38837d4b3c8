// The format of each layer's routed experts.
#pragma once

#include <string>
#include <vector>

#include "models/families.hpp"
#include "models/node.hpp"

namespace moejit::models {

/// Of the names with wildcards or regular expressions, in one config. Plain names have no limit.
inline constexpr int max_patterns = 4096;
inline constexpr int max_pattern_length = 2048;

struct Format {
  WeightFormat weights = WeightFormat::native;
  std::string source;
};

/// One Format for each of `layers`. `settings` is a quantization_config or the side file's settings, and may be absent.
[[nodiscard]] std::vector<Format> read_formats(const Node& settings, const Node& expert_dtype, const Family& family,
                                               const std::vector<int>& layers);

}  // namespace moejit::models
