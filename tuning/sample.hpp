// Which rows a check compares with the reference.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "moejit/spec.hpp"

namespace moejit::tuning {

/// `count` distinct rows, or all if there are no more, ascending. The first and the last come before all others, then
/// those on both sides of each power of two, where tiles end, then an even spread.
[[nodiscard]] std::vector<int> sample_rows(int rows, int count);

/// Whether fp32 and double arithmetic might route this token differently, both of them rightly. The logits have the
/// spec's dtype; the bias is empty for a router without one.
[[nodiscard]] bool is_near_tie(const Spec& spec, std::span<const std::uint16_t> logits, std::span<const float> bias);

}  // namespace moejit::tuning
