// A layer has 40 fields and 35 tensors, and every boxed argument costs time in every call. So its ops take the tensors
// as a list, and one string for the rest, such as "gate_up,down,logits,top_k=8,router=softmax". Unlike a handle, that
// means the same in every process, so compiled and exported programs can hold it.
#pragma once

#include <string>
#include <vector>

#include "python/binding/call.hpp"

namespace moejit::binding {

struct Signature {
  Spec spec;
  std::vector<Tensor moejit_args::*> tensors;  ///< In the order of their names

  /// The inputs, and then the outputs, each in its place.
  [[nodiscard]] Args bind(std::span<const TorchTensor> inputs, std::span<const TorchTensor> outputs = {}) const;
};

/// Each text is parsed once.
[[nodiscard]] const Signature& parse_signature(const std::string& text);

}  // namespace moejit::binding
