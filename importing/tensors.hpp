// The shapes and dtypes of the tensors that importing reads and writes.
#pragma once

#include <vector>

#include "importing/format.hpp"
#include "moejit/import.h"

namespace moejit::importing {

/// One expert's part of a tensor. Without dtypes, the checkpoint has no such tensor.
struct Form {
  std::vector<std::int64_t> shape{};
  std::vector<DType> dtypes{};
};

struct Forms {
  Form weights, scales, zeros{};
};

/// For a projection of `n` rows and `k` columns.
[[nodiscard]] Forms forms_of(const Spec& spec, Checkpoint checkpoint, std::int64_t n, std::int64_t k);

/// Only the packing kernel copies a bias: FP8 rows keep their order, so the engine's own slice serves.
[[nodiscard]] bool imports_bias(const Spec& spec);

struct GemmTensors {
  moejit_tensor moejit_args::*weights;
  moejit_tensor moejit_args::*scales;
};
[[nodiscard]] GemmTensors gemm_tensors(bool shared, bool down);

/// Sets the tensors of `layer` that importing writes, with null data.
void describe_outputs(const Spec& spec, int device, moejit_args& layer);

/// Of a contiguous tensor; 0 for an absent one.
[[nodiscard]] std::int64_t bytes_of(const moejit_tensor& tensor);

}  // namespace moejit::importing
