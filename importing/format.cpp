#include "importing/format.hpp"

#include "codegen/spec.hpp"

namespace moejit::importing {
namespace {

std::vector<WeightFormat> formats_in(Checkpoint checkpoint) {
  switch (checkpoint) {
    case Checkpoint::gptq:
    case Checkpoint::gptq_v2: return {WeightFormat::int4, WeightFormat::int8};
    case Checkpoint::awq: return {WeightFormat::int4};
    case Checkpoint::compressed_tensors:
      return {WeightFormat::int4, WeightFormat::int8, WeightFormat::mxfp4, WeightFormat::nvfp4};
    case Checkpoint::gpt_oss:
    case Checkpoint::deepseek_mxfp4: return {WeightFormat::mxfp4};
    case Checkpoint::modelopt: return {WeightFormat::mxfp4, WeightFormat::nvfp4};
    default: return {WeightFormat::fp8_block};
  }
}

/// The columns that one stored scale covers.
int scale_span(const device::Packing& packing) {
  return device::is_packed(packing.format) ? device::Packing::depth / packing.groups() : device::scale_block;
}

/// Widths are multiples of this, and so is the start of a slice.
int width_unit(const Spec& spec) { return codegen::is_bytewise(spec) ? 16 : 8; }

bool is_exact(const Spec& spec, int first, int width) {
  if (first % width_unit(spec) != 0) return false;
  const device::Packing packing = codegen::packing_of(spec);
  const int group = device::checkpoint_group(packing);
  const int span = scale_span(packing);
  for (int start = first; group > 0 && start < first + width; start += span) {
    if (start / group != (std::min(start + span, first + width) - 1) / group) return false;
  }
  return true;
}

std::vector<int> exact_splits(const Spec& spec, int full_width) {
  std::vector<int> splits;
  const int units = full_width / width_unit(spec);
  for (int ranks = 1; ranks <= units; ++ranks) {
    const int width = full_width / ranks;
    bool exact = units % ranks == 0;
    for (int rank = 0; exact && rank < ranks; ++rank) exact = is_exact(spec, rank * width, width);
    if (exact) splits.push_back(ranks);
  }
  return splits;
}

}  // namespace

void check_importable(const Spec& spec, Checkpoint checkpoint) {
  if (!codegen::is_known(checkpoint)) {
    throw Failure(Fault::invalid_argument, "checkpoint is {}; use one of {}", static_cast<int>(checkpoint),
                  fmt::join(codegen::names<Checkpoint>, ", "));
  }
  if (checkpoint == Checkpoint::awq && spec.act_order) {
    throw Failure(Fault::invalid_argument, "act_order is set, but a checkpoint of kind awq has no g_idx; clear it");
  }
  if (checkpoint == Checkpoint::gpt_oss && !spec.interleaved) {
    throw Failure(Fault::invalid_argument,
                  "interleaved is not set, but in a checkpoint of kind gpt_oss gate and up alternate; set it, or for "
                  "rows in halves use deepseek_mxfp4");
  }
  if (spec.weight_layout != WeightLayout::own) {
    throw Failure(Fault::invalid_argument, "weight_layout is {}, which is read in place; importing writes only own",
                  codegen::name_of(spec.weight_layout));
  }
  const std::vector<WeightFormat> formats = formats_in(checkpoint);
  if (std::ranges::find(formats, spec.weights) != formats.end()) return;
  std::vector<std::string_view> choices;
  for (const WeightFormat format : formats) choices.push_back(codegen::name_of(format));
  throw Failure(Fault::invalid_argument, "weights is {}, but a checkpoint of kind {} holds {}",
                codegen::weights_name(spec), codegen::name_of(checkpoint), fmt::join(choices, " or "));
}

std::vector<Checkpoint> checkpoints_for(const Spec& spec) {
  std::vector<Checkpoint> checkpoints;
  for (std::size_t kind = 0; kind < codegen::names<Checkpoint>.size(); ++kind) {
    try {
      check_importable(spec, static_cast<Checkpoint>(kind));
      checkpoints.push_back(static_cast<Checkpoint>(kind));
    } catch (const Failure&) {
      // Not one of them
    }
  }
  return checkpoints;
}

std::vector<codegen::KernelSource> kernel_sources(const Spec& spec, Checkpoint checkpoint) {
  // These kinds store MXFP4 alike, so they share one kernel.
  if (spec.weights == WeightFormat::mxfp4 && checkpoint != Checkpoint::gpt_oss) checkpoint = Checkpoint::deepseek_mxfp4;
  const device::Packing packing = codegen::packing_of(spec);
  const auto kernel = [&](std::string_view name, std::string_view call) {
    return codegen::KernelSource{
        .name = fmt::format("moejit_import_{}", name),
        .text = fmt::format(R"(#include "import/{}.hpp"

namespace {{
using namespace moejit;
using namespace moejit::device;
struct Format {{
  static constexpr Checkpoint checkpoint = Checkpoint::{};
  static constexpr Packing packing{{WeightFormat::{}, {}, {}}};
  static constexpr bool act_order = {};
}};
}}

extern "C" __global__ void __launch_bounds__(ImportJob::threads)
moejit_import_{}(const __grid_constant__ ImportJob job) {{
  {};
}}
)",
                            name, codegen::name_of(checkpoint), codegen::name_of(spec.weights),
                            device::checkpoint_group(packing), spec.zero_points, spec.act_order, name, call),
        .threads = device::ImportJob::threads,
        .shared_bytes = device::Packing::depth * sizeof(int)};
  };
  if (!codegen::is_packed(spec)) return {kernel("slice", "slice_blocks(job)")};
  std::vector kernels{kernel("pack", "Packer<Format>(job).run()")};
  if (spec.act_order) kernels.push_back(kernel("order", "sort_input_columns<Format>(job)"));
  return kernels;
}

void check_slice(const Spec& spec, const Slice& slice) {
  const auto [first, width, full_width] = slice;
  if (full_width < width || full_width > codegen::max_width || full_width % width_unit(spec) != 0) {
    throw Failure(Fault::invalid_argument, "full_width is {}; it must be a multiple of {} from the spec's {} to {}",
                  full_width, width_unit(spec), width, codegen::max_width);
  }
  if (first < 0 || first > full_width - width) {
    throw Failure(Fault::invalid_argument, "first_column is {}; a slice of {} in {} columns must start from 0 to {}",
                  first, width, full_width, full_width - width);
  }
  if (is_exact(spec, first, width)) return;
  const device::Packing packing = codegen::packing_of(spec);
  throw Failure(Fault::unsupported,
                "columns {} to {} of {} cannot be sliced exactly from these {} weights; split them equally among {} "
                "ranks, or start every slice at a multiple of {}",
                first, first + width - 1, full_width, codegen::weights_name(spec),
                fmt::join(exact_splits(spec, full_width), ", "),
                device::checkpoint_group(packing) == 0 ? width_unit(spec) : scale_span(packing));
}

}  // namespace moejit::importing
