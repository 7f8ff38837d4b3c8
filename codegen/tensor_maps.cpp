#include "codegen/tensor_maps.hpp"

#include "codegen/shape.hpp"
#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

using std::uint64_t;

/// The dimensions are a unit's bytes, the units along K, the blocks of 16 rows, and the expert.
TensorMapShape packed_map(const Program& program, const void* base, const Matrix& matrix, uint64_t experts) {
  using device::Packing;
  const auto unit_bytes = static_cast<std::uint32_t>(packing_of(program.spec).unit_bytes());
  const uint64_t units = ceil_div(matrix.depth, Packing::depth);
  const uint64_t blocks = ceil_div(matrix.columns, Packing::rows) * uint64_t{1} * matrix.halves;
  return {.base = base,
          .sizes = {unit_bytes / 8, units, blocks, experts},
          .stride_bytes = {unit_bytes, units * unit_bytes, blocks * units * unit_bytes},
          .box = {unit_bytes / 8, static_cast<std::uint32_t>(program.config.up.depth / Packing::depth),
                  static_cast<std::uint32_t>(program.config.up.rows / Packing::rows), 1},
          .packed = true};
}

/// The dimensions are the contiguous one, the other one of K and columns, gate or up, and the expert. Two 8-bit weights
/// count as one element.
TensorMapShape plain_map(const Spec& spec, const void* base, const Matrix& matrix, bool routed) {
  const uint64_t columns = matrix.columns;
  const uint64_t depth = matrix.depth / (is_bytewise(spec) ? 2 : 1);
  const uint64_t halves = matrix.halves;
  const uint64_t experts = routed ? local_experts(spec) : 1;
  const uint64_t expert_bytes = 2 * halves * columns * depth;
  const bool interleaved = routed && spec.interleaved;
  TensorMapShape map{base, {depth, columns, halves, experts}, {}, {64, 64, 1, 1}};
  if (routed && spec.transposed) {
    map.sizes = {columns, depth, halves, experts};
    if (interleaved) map.sizes = {halves * columns, depth, 1, experts};
    map.stride_bytes = {2 * halves * columns, 2 * columns, expert_bytes};
  } else if (interleaved) {
    map.stride_bytes = {2 * halves * depth, 2 * depth, expert_bytes};
  } else {
    map.stride_bytes = {2 * depth, 2 * columns * depth, expert_bytes};
  }
  return map;
}

/// Marlin's dimensions are the words of 64 columns, those groups, K by 16 and the expert. wna16's are a plain map's.
TensorMapShape foreign_map(const Program& program, const void* base, const Matrix& matrix) {
  const auto bits = static_cast<std::uint32_t>(packing_of(program.spec).code_bits());
  const auto tile_rows = static_cast<std::uint32_t>(program.config.up.rows);
  const auto tile_depth = static_cast<std::uint32_t>(program.config.up.depth);
  const uint64_t columns = matrix.columns;
  const uint64_t depth = matrix.depth;
  const uint64_t experts = local_experts(program.spec);
  const uint64_t expert_bytes = columns * depth * bits / 8;
  if (program.spec.weight_layout == WeightLayout::marlin) {
    return {.base = base,
            .sizes = {uint64_t{16} * bits, columns / 64, depth / 16, experts},
            .stride_bytes = {uint64_t{128} * bits, 2 * columns * bits, expert_bytes},
            .box = {16 * bits, tile_rows / 64, tile_depth / 16, 1},
            .packed = true};
  }
  return {.base = base,
          .sizes = {depth * bits / 16, columns, 1, experts},
          .stride_bytes = {depth * bits / 8, expert_bytes, expert_bytes},
          .box = {tile_depth * bits / 16, tile_rows, 1, 1},
          .fetches_line_pairs = true};
}

TensorMapShape weight_map(const Program& program, const void* base, const Matrix& matrix, bool routed, uint64_t slots) {
  if (base == nullptr || matrix.columns == 0 || matrix.depth == 0) return {};
  if (program.spec.weight_layout != WeightLayout::own) return foreign_map(program, base, matrix);
  TensorMapShape map = is_packed(program.spec)
                           ? packed_map(program, base, matrix, routed ? local_experts(program.spec) : 1)
                           : plain_map(program.spec, base, matrix, routed);
  // Pairs of lines suit DRAM better, but once the activations crowd L2 the second line is evicted before its use.
  map.fetches_line_pairs = program.config.tokens <= 96 || slots <= uint64_t{64} * local_experts(program.spec);
  return map;
}

TensorMapShape row_map(const void* base, uint64_t width_bytes, uint64_t stride_bytes, uint64_t rows,
                       std::uint32_t box_rows) {
  return {.base = base,
          .sizes = {width_bytes / 2, rows, 1, 1},
          .stride_bytes = {stride_bytes, stride_bytes, stride_bytes},
          .box = {64, box_rows, 1, 1},
          .fetches_line_pairs = true};
}

}  // namespace

std::array<TensorMapShape, device::TensorMaps::count> tensor_maps(const Program& program,
                                                                  const device::Params& params) {
  const Spec& spec = program.spec;
  const device::Args& args = params.args;
  const device::Scratch& scratch = params.scratch;
  const uint64_t slots = uint64_t{1} * args.tokens * slots_per_token(spec);
  const auto box_rows = static_cast<std::uint32_t>(token_box_rows(program.config));
  const uint64_t element_bytes = is_bytewise(spec) ? 1 : 2;
  const device::Rows input =
      copies_input(spec, program.config) ? device::Rows{scratch.slot_rows, spec.hidden} : args.input;
  const void* activations = is_bytewise(spec) ? static_cast<void*>(scratch.activation_bytes) : scratch.activations;
  const bool gathers = spec.layout == Layout::tokens && !copies_input(spec, program.config);
  return {weight_map(program, args.gate_up, gate_up_matrix(spec, spec.intermediate), true, slots),
          weight_map(program, args.down, down_matrix(spec, spec.intermediate), true, slots),
          weight_map(program, args.shared_gate_up, gate_up_matrix(spec, spec.shared_intermediate), false, slots),
          weight_map(program, args.shared_down, down_matrix(spec, spec.shared_intermediate), false, slots),
          row_map(gathers ? nullptr : input.data, element_bytes * spec.hidden, 2 * input.stride, slots, box_rows),
          row_map(spec.gemm_only ? nullptr : activations, element_bytes * spec.intermediate,
                  element_bytes * spec.intermediate, slots, box_rows)};
}

}  // namespace moejit::codegen
