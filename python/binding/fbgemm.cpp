// FBGEMM's fused_moe, on weights that are not shuffled. docs/drop-ins.md has the contract.
#include "python/binding/call.hpp"

namespace moejit::binding {
namespace {

enum FusedQuant : std::int64_t { no_quant, smooth_dynamic_quant, dynamic_quant };

TorchTensor fused_moe(const TorchTensor& input, const TorchTensor& gate_up, const TorchTensor& down,
                      const TorchTensor& ids, const TorchTensor& weights, const MaybeTensor& input_scales,
                      const MaybeTensor& gate_up_scales, const MaybeTensor& down_scales,
                      const MaybeTensor& smooth_scales, std::int64_t /*block_m*/, bool gate_only, std::int64_t mode) {
  const bool quantized = gate_up.element_size() == 1;
  require(mode >= no_quant && mode <= dynamic_quant,
          "fused_quant is {}; use 0 for none, 1 for smooth dynamic or 2 for dynamic quantisation", mode);
  require(quantized || mode == no_quant, "fused_quant is {}, which needs int8 or float8_e4m3fn weights, not {}", mode,
          toString(gate_up.scalar_type()));
  require(mode != smooth_dynamic_quant || smooth_scales, "fused_quant is 1, which needs smooth_scales");
  Args args;
  args.gate_up = describe(gate_up);
  args.down = describe(down);
  Spec spec{.activation = gate_only ? Activation::gelu_tanh : Activation::geglu_tanh};
  if (!quantized) return run_experts(spec, args, input, weights, ids);

  spec.weights = dtype_of(args.gate_up) == DType::int8 ? WeightFormat::int8_w8a8 : WeightFormat::fp8_channel;
  spec.weight_only = mode == no_quant;
  const auto spread = [&](std::string_view name, const MaybeTensor& scales, const Tensor& matrix, int axis) {
    return spread_scales(name, scales, matrix.shape[0], axis_size("a weight tensor", matrix, 3, axis), false);
  };
  const MaybeTensor first = spread("gate_up_scales", gate_up_scales, args.gate_up, 1);
  const MaybeTensor second = spread("down_scales", down_scales, args.down, 1);
  const MaybeTensor smoothing =
      mode == smooth_dynamic_quant ? spread("smooth_scales", smooth_scales, args.down, 2) : std::nullopt;
  args.input_scales = describe(input_scales);
  args.gate_up_scales = describe(first);
  args.down_scales = describe(second);
  args.smoothing = describe(smoothing);
  return run_experts(spec, args, input, weights, ids);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(moejit, library) {
  library.def(
      "fused_moe(Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor topk_ids, Tensor topk_weights, "
      "Tensor? input_scales=None, Tensor? gate_up_scales=None, Tensor? down_scales=None, Tensor? smooth_scales=None, "
      "int block_m=32, bool gate_only=True, int fused_quant=0) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(moejit, CompositeExplicitAutograd, library) {
  library.impl("fused_moe", TORCH_BOX(&fused_moe));
}

}  // namespace moejit::binding
