// The choices in a Spec. The kernels include this file too, so it includes nothing.
#pragma once

namespace moejit {

enum class DType : int { bf16, fp16, fp32, int32, int64, e4m3, int8, uint8 };

/// `native` weights have the layer's dtype.
enum class WeightFormat : int {
  native,
  fp8_tensor,
  fp8_channel,
  fp8_block,
  int8,
  int8_w8a8,
  int4,
  mxfp4,
  nvfp4,
  fp8_group,  ///< e4m3 with 16-bit scales for groups of K; only in the marlin layout
};

enum class Router : int {
  softmax,
  topk_then_softmax,
  softmax_group_max,
  sigmoid_grouped,
  sigmoid_bias,
  sqrtsoftplus,
  softmax_bias,
  sigmoid_on_input,
  gemma4,
  sparsemixer,
};

/// From `relu2` on there is no gate, and the first GEMM's weights are [E, I, H].
enum class Activation : int {
  swiglu,
  geglu_tanh,
  swiglu_oai,
  swiglu_clamp,
  swiglu_step,
  situ,
  relu2,
  gelu,
  gelu_tanh,
  silu,
  none,  ///< Only with `gemm_only`
};

/// How the input rows arrive. In `sorted` and `batched` each row is already with its one expert, and the output has the
/// input's shape.
enum class Layout : int {
  tokens,   ///< [T, H], with logits or with ids and weights
  sorted,   ///< [rows, H] in expert order, with a count for each expert on the device
  batched,  ///< [E, max rows, H], with a count for each expert on the device
};

/// How weights with 16-bit activations lie in memory. Only a `gemm_only` Spec reads another library's layout.
enum class WeightLayout : int {
  own,     ///< From an import call
  marlin,  ///< vLLM's Marlin kernels', with their permuted scales and zeros
  wna16,   ///< vLLM's moe_wna16: rows of int4 or int8 codes
};

}  // namespace moejit
