// The values that a weight matrix's bytes stand for, in every format.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "codegen/spec.hpp"
#include "reference/layer.hpp"

namespace moejit::reference {

/// One expert's weights in one GEMM, as the layer takes them.
struct Weights {
  Spec spec;  ///< Gives the format; `interleaved` applies only to a matrix with two halves
  codegen::Matrix shape{};
  const void* data = nullptr;
  const float* scales = nullptr;  ///< This matrix's `codegen::scale_count` values
  device::GroupTerms terms{};     ///< This matrix's, in a weight_layout other than our own

  [[nodiscard]] bool is_interleaved() const { return spec.interleaved && shape.halves == 2; }
};

/// `shape.halves` x `shape.columns` rows of `shape.depth` values: all of the gate's, then all of up's, however they are
/// stored. With act_order the columns stay in their packed order. Not for transposed weights.
[[nodiscard]] std::vector<std::vector<double>> dequantized_rows(const Weights& weights, const Fetch& fetch);

/// Decodes rows in the order in which they are stored, which for packed weights includes the padding.
class RowDecoder {
 public:
  RowDecoder(const Weights& weights, const Fetch& fetch);

  [[nodiscard]] int stored_rows() const;
  /// Where a stored row is among `dequantized_rows`, or -1 for padding.
  [[nodiscard]] int place_of(int row) const;
  /// Fetches some rows in place of the last ones. `first` is a multiple of `Packing::rows`.
  void load(int first, int count, const Fetch& fetch);
  /// One of the loaded rows that is not padding. Any number of threads may call this.
  void decode(int row, std::vector<double>& values) const;

 private:
  [[nodiscard]] std::int64_t offset_of(int row) const;
  [[nodiscard]] double outer_scale(int row, int k) const;
  template <int Bits>
  void decode_packed(int row, std::vector<double>& values) const;
  void load_foreign(const Fetch& fetch);
  void decode_foreign(int row, std::vector<double>& values) const;

  Weights weights_;
  device::Packing packing_;
  std::vector<float> scales_;
  std::array<double, 256> code_values_{};
  std::vector<std::uint16_t> code_bits_;  // [row of a unit, k, bit]
  std::vector<std::uint8_t> loaded_;
  int first_loaded_ = 0;

  // Another library's layout is loaded whole, since Marlin's rows do not lie together.
  std::vector<std::uint8_t> group_scales_;
  std::vector<std::uint8_t> group_zeros_;
  std::vector<int> group_index_;
};

}  // namespace moejit::reference
