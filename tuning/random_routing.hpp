// Random choices of experts, made on the host. `shares` say how often each expert is chosen, on any scale; no expert
// is chosen by more than every token, and what it cannot take goes to the others.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moejit::tuning {

/// Rows of `count` distinct ids below `experts`. Without shares all are as likely, and in random order.
[[nodiscard]] std::vector<int> random_ids(std::size_t rows, int count, int experts, std::uint64_t seed,
                                          std::span<const double> shares = {});

/// With standard normal noise added, the `top_k` largest of these logits fall on the experts by their shares.
[[nodiscard]] std::vector<float> mean_logits_for(std::span<const double> shares, int top_k);

/// What an align op makes, with the lengths and the padding that vLLM gives it.
struct AlignedSlots {
  std::vector<int> slots;
  std::vector<int> experts;
  int used = 0;
};
/// `ids` has each slot's local expert, or -1.
[[nodiscard]] AlignedSlots align_slots(std::span<const int> ids, int experts, int block_rows);

}  // namespace moejit::tuning
