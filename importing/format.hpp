// What follows from a spec and a kind of checkpoint: whether they go together, the kernels, and the slices that work.
#pragma once

#include "codegen/names.hpp"
#include "codegen/source.hpp"
#include "templates/import/job.hpp"

namespace moejit::codegen {
template <>
inline constexpr auto names<device::Checkpoint> = std::to_array<std::string_view>(
    {"gptq", "gptq_v2", "awq", "compressed_tensors", "gpt_oss", "deepseek_mxfp4", "modelopt", "fp8_block"});
}  // namespace moejit::codegen

namespace moejit::importing {

using device::Checkpoint;

/// Throws a Failure unless such a checkpoint can become the spec's weights.
void check_importable(const Spec& spec, Checkpoint checkpoint);

/// Every kind that can.
[[nodiscard]] std::vector<Checkpoint> checkpoints_for(const Spec& spec);

/// Each takes one device::ImportJob. The first converts; with act_order the second sorts the input's columns. They do
/// not depend on the layer's sizes.
[[nodiscard]] std::vector<codegen::KernelSource> kernel_sources(const Spec& spec, Checkpoint checkpoint);

struct Slice {
  int first_column;
  int width;
  int full_width;
};

/// Throws a Failure, which names the splits that work, unless each of the slice's scales lies in one of the
/// checkpoint's groups.
void check_slice(const Spec& spec, const Slice& slice);

}  // namespace moejit::importing
