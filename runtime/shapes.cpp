#include "runtime/shapes.hpp"

#include "codegen/launch.hpp"

namespace moejit::runtime {

MatrixShapes matrix_shapes(const Spec& spec, const codegen::Matrix& matrix, bool shared) {
  const std::int64_t experts = codegen::local_experts(spec);
  const auto each = [&](auto... sizes) { return shared ? Shape{sizes...} : Shape{experts, sizes...}; };
  const std::int64_t rows = std::int64_t{matrix.halves} * matrix.columns;
  const std::int64_t depth = matrix.depth;
  const std::int64_t scales = codegen::scale_count(spec, matrix);
  MatrixShapes shapes{spec.transposed && !shared ? each(depth, rows) : each(rows, depth), each(scales)};
  if (codegen::is_packed(spec)) {
    const int bits = codegen::packing_of(spec).code_bits();
    switch (spec.weight_layout) {
      case WeightLayout::own: shapes.weights = each(codegen::weight_bytes(spec, matrix)); break;
      case WeightLayout::marlin: shapes.weights = each(depth / 16, rows * bits / 2); break;
      case WeightLayout::wna16: shapes.weights = each(rows, depth * bits / 8); break;
    }
  }
  if (spec.weights == WeightFormat::fp8_block) {
    shapes.scales = each(std::int64_t{matrix.halves} * codegen::ceil_div(matrix.columns, device::scale_block),
                         codegen::ceil_div<std::int64_t>(depth, device::scale_block));
  }
  return shapes;
}

GroupShapes group_shapes(const Spec& spec, std::int64_t groups) {
  const std::int64_t experts = codegen::local_experts(spec);
  const std::int64_t columns = spec.intermediate;
  const std::int64_t bits = columns * codegen::packing_of(spec).code_bits();
  if (spec.weight_layout == WeightLayout::marlin) return {{experts, groups, columns}, {experts, groups, bits / 32}};
  return {{experts, columns, groups}, {experts, bits / 8, groups}};
}

}  // namespace moejit::runtime
