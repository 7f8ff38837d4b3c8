#include "importing/tensors.hpp"

#include "runtime/shapes.hpp"
#include "runtime/tensor_check.hpp"

namespace moejit::importing {

Forms forms_of(const Spec& spec, Checkpoint checkpoint, std::int64_t n, std::int64_t k) {
  const device::Packing packing = codegen::packing_of(spec);
  const std::int64_t group = device::checkpoint_group(packing);
  const std::int64_t groups = group == 0 ? 1 : codegen::ceil_div(k, group);
  const std::int64_t per_word = 32 / packing.code_bits();
  const std::vector words{DType::int32};
  const std::vector bytes{DType::uint8, DType::int8};
  const std::vector halves{spec.scale_dtype};
  if (spec.weights == WeightFormat::nvfp4) return {{{n, k / 2}, bytes}, {{n, groups}, {DType::e4m3, DType::uint8}}};
  if (checkpoint == Checkpoint::gpt_oss) return {{{n, groups, group / 2}, bytes}, {{n, groups}, bytes}};
  if (spec.weights == WeightFormat::mxfp4) return {{{n, k / 2}, bytes}, {{n, groups}, bytes}};
  switch (checkpoint) {
    case Checkpoint::gptq:
    case Checkpoint::gptq_v2:
      return {{{k / per_word, n}, words}, {{groups, n}, halves}, {{groups, n / per_word}, words}};
    case Checkpoint::awq: return {{{k, n / per_word}, words}, {{groups, n}, halves}, {{groups, n / per_word}, words}};
    case Checkpoint::compressed_tensors:
      return {{{n, k / per_word}, words}, {{n, groups}, halves}, {{n / per_word, groups}, words}};
    default:
      return {{{n, k}, {DType::e4m3}},
              {{codegen::ceil_div(n, group), groups}, {DType::fp32, DType::bf16, DType::uint8}}};
  }
}

bool imports_bias(const Spec& spec) { return spec.gate_up_bias && codegen::is_packed(spec); }

GemmTensors gemm_tensors(bool shared, bool down) {
  if (shared && down) return {&moejit_args::shared_down, &moejit_args::shared_down_scales};
  if (shared) return {&moejit_args::shared_gate_up, &moejit_args::shared_gate_up_scales};
  if (down) return {&moejit_args::down, &moejit_args::down_scales};
  return {&moejit_args::gate_up, &moejit_args::gate_up_scales};
}

void describe_outputs(const Spec& spec, int device, moejit_args& layer) {
  const auto described = [&](DType dtype, const runtime::Shape& shape) {
    return moejit_contiguous(nullptr, static_cast<int>(dtype), device, shape.rank, shape.axes.data());
  };
  for (const bool shared : {false, true}) {
    const int width = shared ? spec.shared_intermediate : spec.intermediate;
    if (width == 0) continue;
    for (const bool down : {false, true}) {
      if (down && spec.gemm_only) continue;
      const codegen::Matrix matrix = down ? codegen::down_matrix(spec, width) : codegen::gate_up_matrix(spec, width);
      const runtime::MatrixShapes shapes = runtime::matrix_shapes(spec, matrix, shared);
      const GemmTensors tensors = gemm_tensors(shared, down);
      layer.*tensors.weights = described(runtime::weight_dtype(spec), shapes.weights);
      if (codegen::scale_count(spec, matrix) > 0) layer.*tensors.scales = described(DType::fp32, shapes.scales);
    }
  }
  const int experts = codegen::local_experts(spec);
  const int gate_up_rows = (codegen::is_gated(spec) ? 2 : 1) * spec.intermediate;
  if (imports_bias(spec)) layer.gate_up_bias = described(spec.dtype, {experts, gate_up_rows});
  if (spec.act_order) layer.input_order = described(DType::int32, {experts, spec.hidden});
}

std::int64_t bytes_of(const moejit_tensor& tensor) {
  std::int64_t bytes = runtime::shape_of(tensor).empty() ? 0 : runtime::size_of(static_cast<DType>(tensor.dtype));
  for (const std::int64_t size : runtime::shape_of(tensor)) bytes *= size;
  return bytes;
}

}  // namespace moejit::importing
