// From a call's described tensors to launches. Nothing here touches a GPU.
#pragma once

#include <array>

#include "moejit/ops.h"
#include "ops/sources.hpp"
#include "templates/ops/jobs.hpp"

namespace moejit::ops {

/// Keeps every index of a slot, a row or an entry below 2^30.
inline constexpr int max_slots = 1 << 29;
inline constexpr int max_block_rows = 1 << 16;

struct Launch {
  int kernel = 0;       ///< An index into the setup's shapes
  unsigned blocks = 0;  ///< 0 for no launch
};

/// To be launched in order on one stream.
template <class Job>
struct Call {
  Job job{};
  std::array<Launch, 2> launches{};
};

// Each throws a Failure for an op of another kind, and for any tensor that is not as ops.h has it.
[[nodiscard]] Call<device::TopKJob> call_for(const Setup& setup, const moejit_top_k_args& args);
[[nodiscard]] Call<device::SortJob> call_for(const Setup& setup, const moejit_align_args& args);
[[nodiscard]] Call<device::SortJob> call_for(const Setup& setup, const moejit_token_index_args& args);
[[nodiscard]] Call<device::RowJob> call_for(const Setup& setup, const moejit_expand_args& args);
[[nodiscard]] Call<device::RowJob> call_for(const Setup& setup, const moejit_activation_args& args);
[[nodiscard]] Call<device::RowJob> call_for(const Setup& setup, const moejit_sum_args& args);

[[nodiscard]] std::size_t workspace_bytes(const Setup& setup, std::int64_t slots);

}  // namespace moejit::ops
