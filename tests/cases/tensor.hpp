// A matrix on the host, in any of the types that a call takes.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "moejit/spec.hpp"

namespace moejit::cases {

inline constexpr unsigned char nan_byte = 0xFF;  ///< NaN in every float type, and -1 in the others

struct Tensor {
  DType type = DType::bf16;
  int rows = 0;
  int columns = 0;
  int stride = 0;
  std::vector<unsigned char> bytes;  ///< They end with the last row's last column. Empty for an absent tensor

  Tensor() = default;
  /// Full of NaN, as the padding between rows stays.
  Tensor(DType type, int rows, int columns, int padding = 0);

  /// uint8 is storage only, and has no values.
  [[nodiscard]] double get(int row, int column) const;
  void set(int row, int column, double value);
  /// Repeats `values` along the row.
  void set_row(int row, const std::vector<double>& values);
  void fill(const std::function<double(int row, int column)>& value);
  /// Repeats `values` along every row.
  void fill_rows(const std::vector<double>& values);
  /// Each element is one of `values`, at random.
  void fill_from(const std::vector<double>& values, std::uint64_t seed);

  [[nodiscard]] std::vector<double> row(int row) const;
  [[nodiscard]] std::span<const unsigned char> row_bytes(int row) const;

  friend bool operator==(const Tensor&, const Tensor&) = default;

 private:
  [[nodiscard]] std::size_t offset(int row, int column) const;
};

}  // namespace moejit::cases
