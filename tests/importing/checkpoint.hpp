// Random quantised projections, and their tensors as each kind of checkpoint stores them. Nothing here uses the
// library.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "moejit/import.h"
#include "moejit/spec.hpp"

namespace moejit::importing::test {

template <class T>
using Grid = std::vector<std::vector<T>>;

struct HostTensor {
  DType dtype = DType::uint8;
  std::vector<std::int64_t> shape{};  ///< Empty for an absent tensor
  std::vector<std::uint8_t> bytes{};
};

struct StoredProjection {
  HostTensor weights, scales, zeros, group_index, global_scale, bias;
};

struct Projection {
  Spec spec;
  moejit_checkpoint kind;
  Grid<std::uint32_t> codes{};          ///< [n][k], unsigned
  Grid<std::uint32_t> scales{};         ///< [n][g], or [n / 128][g] for FP8: the stored bits
  Grid<std::uint32_t> zeros{};          ///< [n][g], unsigned
  std::vector<std::uint32_t> groups{};  ///< [k]
  std::vector<float> global_scales{};
  std::vector<std::uint32_t> bias{};
  DType block_scale_dtype = DType::uint8;

  [[nodiscard]] double value(int n, int k) const;
  /// The columns, sorted stably by group.
  [[nodiscard]] std::vector<int> order() const;
  [[nodiscard]] StoredProjection stored() const;
};

/// Neighbouring groups never have the same scale or, if the spec has zero points, the same zero.
[[nodiscard]] Projection random_projection(const Spec& spec, moejit_checkpoint kind, int rows, int columns,
                                           DType block_scale_dtype, std::mt19937& random);

[[nodiscard]] Projection fuse(const Projection& gate, const Projection& up, bool interleaved);

}  // namespace moejit::importing::test
