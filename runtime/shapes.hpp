// The shapes and dtypes that a Spec gives its weight tensors.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "codegen/spec.hpp"
#include "moejit/moejit.h"
#include "moejit/spec.hpp"
#include "templates/args.hpp"

namespace moejit::runtime {

/// A tensor's sizes, held without allocating.
struct Shape {
  Shape(std::initializer_list<std::int64_t> sizes) : rank(static_cast<int>(sizes.size())) {
    std::ranges::copy(sizes, axes.begin());
  }

  [[nodiscard]] std::span<const std::int64_t> sizes() const { return std::span(axes).first(rank); }

  std::array<std::int64_t, MOEJIT_MAX_RANK> axes{};
  int rank;
};

/// What a call gives for one GEMM of all the routed experts, or of the shared one.
struct MatrixShapes {
  Shape weights;
  Shape scales;  ///< For a format that has a `codegen::scale_count`
};
[[nodiscard]] MatrixShapes matrix_shapes(const Spec& spec, const codegen::Matrix& matrix, bool shared);

/// The scales and zero points of a weight_layout other than our own. The zeros have the `weight_dtype`.
struct GroupShapes {
  Shape scales;
  Shape zeros;
};
[[nodiscard]] GroupShapes group_shapes(const Spec& spec, std::int64_t groups);

/// Along K, unless the groups are indexed.
[[nodiscard]] constexpr int group_count(const Spec& spec) {
  const int depth = codegen::packing_of(spec).group_depth();
  return depth == 0 ? 1 : codegen::ceil_div(spec.hidden, depth);
}

[[nodiscard]] constexpr DType group_scale_dtype(const Spec& spec) {
  return codegen::packing_of(spec).scale_bytes() == 1 ? DType::uint8 : spec.scale_dtype;
}

/// Also that of a quantised input.
[[nodiscard]] constexpr DType weight_dtype(const Spec& spec) {
  if (spec.weight_layout == WeightLayout::marlin) return DType::int32;
  if (codegen::is_packed(spec)) return DType::uint8;
  if (spec.weights == WeightFormat::native) return spec.dtype;
  return spec.weights == WeightFormat::int8_w8a8 ? DType::int8 : DType::e4m3;
}

/// The dynamic scales in each row of a quantised input.
[[nodiscard]] constexpr int input_scale_columns(const Spec& spec) {
  return spec.weights == WeightFormat::fp8_block ? codegen::ceil_div(spec.hidden, device::scale_block) : 1;
}

}  // namespace moejit::runtime
