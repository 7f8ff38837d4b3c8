#include "tuning/weights.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/bind.hpp"

namespace moejit::tuning {
namespace {

using codegen::ceil_div;

constexpr double cold_weight_bytes = 1.5e9;
constexpr double nvfp4_block_scale = 128;  // High in e4m3's range, as in a checkpoint

/// Of the codes that Probe::fill_packed draws, less their zero points.
double code_deviation(WeightFormat format) {
  if (format == WeightFormat::int8) return 74;
  return format == WeightFormat::int4 ? 4.3 : 2.93;
}

double matrix_checkpoint_bytes(const Spec& spec, const codegen::Matrix& shape) {
  const auto apart = static_cast<double>(codegen::scale_count(spec, shape) * sizeof(float));
  if (!codegen::is_packed(spec)) return static_cast<double>(codegen::weight_bytes(spec, shape)) + apart;
  const device::Packing packing = codegen::packing_of(spec);
  const int group = packing.is_integer() ? spec.group_size : device::Packing::depth / packing.groups();
  const double groups = group == 0 ? 1 : ceil_div(shape.depth, group);
  const double codes = shape.depth + (spec.zero_points ? groups : 0);
  return (codes * packing.code_bits() / 8 + groups * packing.scale_bytes()) * shape.halves * shape.columns + apart;
}

}  // namespace

RandomWeights::RandomWeights(const Probe& probe, const Spec& spec, int most_copies) : spec_(spec) {
  const int experts = codegen::local_experts(spec);
  const int shared = spec.shared_intermediate > 0 ? 1 : 0;
  parts_ = {{{codegen::gate_up_matrix(spec, spec.intermediate), experts},
             {codegen::down_matrix(spec, spec.intermediate), experts},
             {codegen::gate_up_matrix(spec, spec.shared_intermediate), shared},
             {codegen::down_matrix(spec, spec.shared_intermediate), shared}}};
  const auto take = [&](std::size_t bytes) {
    return std::exchange(copy_bytes_,
                         copy_bytes_ + ceil_div(bytes, Probe::largest_read_block) * Probe::largest_read_block);
  };
  for (Part& part : parts_) {
    part.weights_offset = take(part.experts * codegen::weight_bytes(spec, part.shape));
    part.scales_offset = take(part.experts * codegen::scale_count(spec, part.shape) * sizeof(float));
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

void RandomWeights::fill(const Probe& probe, const Part& part, device::u8* copy, std::uint64_t seed) const {
  const std::span bytes(copy + part.weights_offset, part.experts * codegen::weight_bytes(spec_, part.shape));
  const std::span scales(reinterpret_cast<float*>(copy + part.scales_offset),
                         part.experts * codegen::scale_count(spec_, part.shape));
  const double deviation = 1 / std::sqrt(part.shape.depth);
  if (codegen::is_bytewise(spec_)) {
    probe.fill_bytes(bytes, runtime::weight_dtype(spec_), seed);
    probe.fill_scales(scales, seed + 1, deviation / Probe::byte_deviation(runtime::weight_dtype(spec_)));
  } else if (codegen::is_packed(spec_)) {
    const double scale = deviation / code_deviation(spec_.weights);
    probe.fill_packed(bytes, spec_, part.shape, seed, scales.empty() ? scale : nvfp4_block_scale);
    probe.fill_scales(scales, seed + 1, scale / nvfp4_block_scale);
  } else {
    probe.fill_normal({reinterpret_cast<device::u16*>(bytes.data()), bytes.size() / 2}, spec_.dtype, seed, deviation);
  }
}

void RandomWeights::point_at(int call, device::Args& args) const {
  const device::u8* copy = memory_.data<device::u8>() + call * copy_bytes_ % memory_.size();
  const auto point = [&](const Part& part, const void*& weights, const float*& scales) {
    if (part.experts == 0) return;
    weights = copy + part.weights_offset;
    if (codegen::scale_count(spec_, part.shape) > 0) scales = reinterpret_cast<const float*>(copy + part.scales_offset);
  };
  point(parts_[0], args.gate_up, args.scales.gate_up);
  point(parts_[1], args.down, args.scales.down);
  point(parts_[2], args.shared_gate_up, args.shared_scales.gate_up);
  point(parts_[3], args.shared_down, args.shared_scales.down);
}

double checkpoint_bytes(const Spec& spec, int width) {
  if (width == 0) return 0;
  return matrix_checkpoint_bytes(spec, codegen::gate_up_matrix(spec, width)) +
         matrix_checkpoint_bytes(spec, codegen::down_matrix(spec, width));
}

}  // namespace moejit::tuning
