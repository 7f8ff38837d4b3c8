// The tensors of one call, on the host.
#pragma once

#include <array>

#include "reference/layer.hpp"
#include "tests/cases/tensor.hpp"

namespace moejit::cases {

/// What varies between random calls of one spec and size.
struct Form {
  std::uint64_t seed = 0;
  DType floats = DType::fp32;     ///< Of logits, routing weights, selection bias and expert scales
  DType integers = DType::int32;  ///< Of ids and of the hash table
  bool supplied_ids = false;      ///< In place of logits. Where there are no logits, the optional weights
  bool padded = false;            ///< Strides are longer than rows
  bool residual = false;          ///< Only a whole layer in the tokens layout takes one
  double gain = 1.5;              ///< The deviation of gate and up before the activation

  // The rest is for quantised weights.

  /// Otherwise FP8's input lies on e4m3's grid: in a narrow layer, the rounding that the format cannot avoid adds up by
  /// chance in some row
  bool rough = false;
  bool tiny_weights = false;  ///< Gate and up are small and the input large, and codes and scales may be subnormal
  int rank = 0;               ///< The weights are this part of those that one rank gets from the same seed
  int ranks = 1;

  [[nodiscard]] double input_size() const { return tiny_weights ? 64 : 1; }
};

/// The largest 8-bit activation.
[[nodiscard]] inline double largest_code(const Spec& spec) {
  return spec.weights == WeightFormat::int8_w8a8 ? 127 : 448;
}

/// The fields are those of device::Args. The outputs hold what the call finds in them, and after a run what it left.
struct Call {
  /// Random, with a result of about unit size.
  Call(const Spec& spec, int tokens, const Form& form = {});

  /// Gives the address at which kernels find a tensor that is present.
  using Place = std::function<void*(const char* name, Tensor& tensor, bool is_output)>;
  [[nodiscard]] device::Args args(const Place& place);
  [[nodiscard]] device::Args host_args();
  /// The reference's output.
  [[nodiscard]] std::vector<std::vector<double>> expected(
      reference::Activations activations = reference::Activations::exact);
  /// Quantises the values if the spec takes a quantised input.
  void set_input(const Tensor& values);

  Spec spec;
  Tensor logits, ids, weights, input, residual;
  Tensor gate_up, down, gate_up_bias, down_bias, shared_gate_up, shared_down, shared_gate;
  std::array<Tensor, 4> scales;  ///< Of gate_up, down, shared_gate_up and shared_down
  Tensor input_scale, activation_scale, input_scales, smoothing, input_order;
  Tensor selection_bias, expert_scales, token_ids, hash_table, expert_map, counts;
  Tensor sorted_slots, block_experts, used_entries, output_rows, group_scales, group_zeros, group_index;
  int block_rows = 0;
  Tensor output, chosen_ids, chosen_weights;
  bool residual_is_output = false;
  unsigned char workspace_byte = nan_byte;
};

}  // namespace moejit::cases
