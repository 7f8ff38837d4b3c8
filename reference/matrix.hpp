// Reading the call's tensors as doubles, and multiplying by them.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/weights.hpp"

namespace moejit::reference {

using Vector = std::vector<double>;

template <class T>
[[nodiscard]] std::vector<T> read(const T* from, std::int64_t count, const Fetch& fetch) {
  std::vector<T> values(count);
  if (count > 0) fetch(values.data(), from, values.size() * sizeof(T));
  return values;
}

[[nodiscard]] Vector read_floats(const device::u16* from, int count, DType dtype, const Fetch& fetch);
/// The start of one row of a table of floats; `absent` in every place if there is no table.
[[nodiscard]] Vector read_floats(const device::Table& table, std::int64_t row, int count, double absent,
                                 const Fetch& fetch);
[[nodiscard]] std::vector<long long> read_integers(const device::Table& table, std::int64_t row, int count,
                                                   const Fetch& fetch);

/// y = W x + b, where y has the gate's values and then up's.
struct Linear {
  Weights weights;
  const device::u16* bias = nullptr;  ///< Optional; interleaved or permuted if the spec says so
};

/// Fetches each weight once, a bounded piece at a time, whatever the number of vectors.
[[nodiscard]] std::vector<Vector> multiply(const Linear& linear, const std::vector<Vector>& vectors,
                                           const Fetch& fetch);

}  // namespace moejit::reference
