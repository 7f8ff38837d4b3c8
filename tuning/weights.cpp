#include "tuning/weights.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "reference/foreign_layouts.hpp"
#include "runtime/shapes.hpp"

namespace moejit::tuning {
namespace {

using codegen::ceil_div;

constexpr double cold_weight_bytes = 1.5e9;
constexpr double nvfp4_block_scale = 128;  // High in e4m3's range, as in a checkpoint

/// Of the codes that Probe::fill_packed draws, less their zero points.
double code_deviation(WeightFormat format) {
  if (format == WeightFormat::int8) return 74;
  if (format == WeightFormat::fp8_group) return Probe::byte_deviation(DType::e4m3);
  return format == WeightFormat::int4 ? 4.3 : 2.93;
}

double matrix_checkpoint_bytes(const Spec& spec, const codegen::Matrix& shape) {
  const auto apart = static_cast<double>(codegen::scale_count(spec, shape) * sizeof(float));
  if (!codegen::is_packed(spec)) return static_cast<double>(codegen::weight_bytes(spec, shape)) + apart;
  const device::Packing packing = codegen::packing_of(spec);
  const int group = packing.group_depth();
  const double groups = group == 0 ? 1 : ceil_div(shape.depth, group);
  const double codes = shape.depth + (spec.zero_points ? groups : 0);
  return (codes * packing.code_bits() / 8 + groups * packing.scale_bytes()) * shape.halves * shape.columns + apart;
}

}  // namespace

RandomWeights::RandomWeights(const Probe& probe, const Spec& spec, int most_copies) : spec_(spec) {
  const int experts = codegen::local_experts(spec);
  const int shared = spec.shared_intermediate > 0 ? 1 : 0;
  parts_ = {{{codegen::gate_up_matrix(spec, spec.intermediate), experts},
             {codegen::down_matrix(spec, spec.intermediate), spec.gemm_only ? 0 : experts},
             {codegen::gate_up_matrix(spec, spec.shared_intermediate), shared},
             {codegen::down_matrix(spec, spec.shared_intermediate), shared}}};
  const auto take = [&](std::size_t bytes) {
    const std::size_t padded = ceil_div(bytes, Probe::largest_read_block) * Probe::largest_read_block;
    return Piece{std::exchange(copy_bytes_, copy_bytes_ + padded), bytes};
  };
  const device::Packing packing = codegen::packing_of(spec);
  const bool foreign = spec.weight_layout != WeightLayout::own;
  for (Part& part : parts_) {
    const std::int64_t rows = part.experts * part.shape.columns;
    const std::int64_t terms = foreign ? rows * groups(spec) : 0;
    part.weights = take(foreign ? rows * part.shape.depth * packing.code_bits() / 8
                                : part.experts * codegen::weight_bytes(spec, part.shape));
    part.scales = take(part.experts * codegen::scale_count(spec, part.shape) * sizeof(float));
    part.group_scales = take(terms * packing.scale_bytes());
    part.group_zeros = take(spec.zero_points ? terms * packing.code_bits() / 8 : 0);
  }

  const auto bytes = static_cast<double>(copy_bytes_);
  const double wanted = std::min<double>(std::ceil(cold_weight_bytes / bytes), most_copies);
  const double fitting = 0.8 * static_cast<double>(runtime::free_device_bytes()) / bytes;
  memory_ = runtime::DeviceBuffer(static_cast<std::size_t>(std::clamp(fitting, 1.0, wanted)) * copy_bytes_);

  // The gaps are written too, since the read limit is measured on these bytes.
  probe.stream().fill(memory_.data(), 0, memory_.size());
  std::uint64_t seed = 1 << 20;
  for (std::size_t offset = 0; offset < memory_.size(); offset += copy_bytes_) {
    for (const Part& part : parts_) {
      if (part.experts > 0) fill(probe, part, memory_.data<device::u8>() + offset, seed += 2);
    }
  }
}

int RandomWeights::groups(const Spec& spec) { return runtime::group_count(spec) * (spec.indexed_groups ? 2 : 1); }

void RandomWeights::fill(const Probe& probe, const Part& part, device::u8* copy, std::uint64_t seed) const {
  const std::span bytes = part.weights.in<device::u8>(copy);
  const std::span scales = part.scales.in<float>(copy);
  const double deviation = 1 / std::sqrt(part.shape.depth);
  if (spec_.weight_layout != WeightLayout::own) {
    fill_foreign(probe, part, copy, seed);
  } else if (codegen::is_bytewise(spec_)) {
    probe.fill_bytes(bytes, runtime::weight_dtype(spec_), seed);
    probe.fill_scales(scales, seed + 1, deviation / Probe::byte_deviation(runtime::weight_dtype(spec_)));
  } else if (codegen::is_packed(spec_)) {
    const double scale = deviation / code_deviation(spec_.weights);
    probe.fill_packed(bytes, spec_, part.shape, seed, scales.empty() ? scale : nvfp4_block_scale);
    probe.fill_scales(scales, seed + 1, scale / nvfp4_block_scale);
  } else {
    probe.fill_normal(part.weights.in<device::u16>(copy), spec_.dtype, seed, deviation);
  }
}

void RandomWeights::fill_foreign(const Probe& probe, const Part& part, device::u8* copy, std::uint64_t seed) const {
  const std::span codes = part.weights.in<device::u8>(copy);
  const std::span scale_bytes = part.group_scales.in<device::u8>(copy);
  const double scale = std::ldexp(1 / std::sqrt(part.shape.depth) / code_deviation(spec_.weights),
                                  reference::marlin::folded_exponent(spec_));
  if (spec_.weights == WeightFormat::fp8_group) {
    probe.fill_bytes(codes, DType::e4m3, seed);
  } else {
    probe.fill_codes(codes, spec_.weights, seed);
  }
  if (spec_.weights == WeightFormat::mxfp4) {
    probe.fill_codes(scale_bytes, spec_.weights, seed + 1, 127 + std::ilogb(scale), 1);
  } else if (spec_.weights == WeightFormat::nvfp4) {
    constexpr unsigned byte_of_128 = 0xB0;
    probe.fill_codes(scale_bytes, spec_.weights, seed + 1, byte_of_128, 7);
    probe.fill_scales(part.scales.in<float>(copy), ~seed, scale / nvfp4_block_scale);
  } else {
    probe.fill_normal(part.group_scales.in<device::u16>(copy), spec_.scale_dtype, seed + 1, scale);
    probe.fill_codes(part.group_zeros.in<device::u8>(copy), spec_.weights, ~seed);
  }
}

void RandomWeights::point_at(int call, device::Args& args) const {
  device::u8* copy = memory_.data<device::u8>() + call * copy_bytes_ % memory_.size();
  const auto point = [&](const Part& part, const void*& weights, const float*& scales) {
    weights = part.weights.in<device::u8>(copy).data();
    scales = part.scales.in<float>(copy).data();
  };
  point(parts_[0], args.gate_up, args.scales.gate_up);
  point(parts_[1], args.down, args.scales.down);
  point(parts_[2], args.shared_gate_up, args.shared_scales.gate_up);
  point(parts_[3], args.shared_down, args.shared_scales.down);
  args.group_terms.scales = parts_[0].group_scales.in<device::u16>(copy).data();
  args.group_terms.zeros = parts_[0].group_zeros.in<device::u8>(copy).data();
  args.group_terms.groups = groups(spec_);
}

double checkpoint_bytes(const Spec& spec, int width) {
  if (width == 0) return 0;
  return matrix_checkpoint_bytes(spec, codegen::gate_up_matrix(spec, width)) +
         (spec.gemm_only ? 0 : matrix_checkpoint_bytes(spec, codegen::down_matrix(spec, width)));
}

}  // namespace moejit::tuning
