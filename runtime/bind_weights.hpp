// The part of `bind` that concerns the model's own tensors: weights, biases and scales.
#pragma once

#include "runtime/tensor_check.hpp"

namespace moejit::runtime {

/// For `expect`.
inline constexpr std::string_view whole_layer = "a whole layer, not gemm_only";

void bind_weights(const Spec& spec, const moejit_args& given, TensorCheck& check, device::Args& args);

}  // namespace moejit::runtime
