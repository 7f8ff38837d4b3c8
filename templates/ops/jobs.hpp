// The one parameter of each stand-alone op's kernels. Host and device code both include this file. A tensor that is
// absent has a null pointer, and ops.h says what each means.
#pragma once

#include "args.hpp"

namespace moejit::device {

/// Divides any number from 0 to 2^30 by one multiplication.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int value) : value_(value) {
    while (1 << (shift_ - 30) < value) ++shift_;
    multiplier_ = static_cast<u32>(((u64{1} << shift_) + value - 1) / value);
  }

  [[nodiscard]] constexpr int value() const { return value_; }
  [[nodiscard]] constexpr int divide(int n) const {
    return static_cast<int>(u64{multiplier_} * static_cast<u32>(n) >> shift_);
  }

 private:
  int value_ = 1;
  int shift_ = 30;
  u32 multiplier_ = 1 << 30;
};

/// Has the names of Args, so that TokenRouter reads either.
struct TopKJob {
  Table logits;
  Table chosen_ids;
  Table chosen_weights;
  Table slot_numbers;
  const u8* is_padding;
  int tokens;
  float norm_epsilon;
  int vocabulary;
  bool choice_major;
  bool activated;
  bool bias_includes_scores;
  Table selection_bias;  // The stride is 0 where all tokens share one row
  Table expert_scales;
  Table token_ids;
  Table hash_table;
};

/// Align, and token index, which is align with blocks of one row.
struct SortJob {
  Table ids;
  const int* expert_map;
  int slots;

  // Each warp places one run of slots. A chunk is the runs of several blocks.
  int warp_slots;
  Divisor chunk_blocks;
  int chunk_slots;
  int* chunk_counts;  // [Shape::chunks, local experts]; null with few slots, which are one chunk

  Divisor block_rows;
  Divisor slots_per_number;  // An entry is its slot divided by this
  int* entries;
  int entry_count;
  int padding;
  int* block_experts;
  int block_count;
  int tail_expert;
  int* used;
  int* slot_rows;
  int* kept_slots;
  int* counts;
};

/// Expand, activation and sum, which each make an output row from input rows.
struct RowJob {
  Table input;
  Table output;
  int input_rows;
  int output_rows;
  Table indices;  // Expand's row_slots, or the sum's slot_rows
  Table weights;
  Table mask;
  Table ids;
  Table residual;
  const int* expert_map;
  int mapped_experts;
  float scale;
};

}  // namespace moejit::device
