// The ops' kernels for a model, for filling a cache ahead of time.
#pragma once

#include <vector>

#include "codegen/source.hpp"

namespace moejit::ops {

/// One program for each op that the layer's steps can be run with, other than the grouped GEMMs. No GPU is needed.
[[nodiscard]] std::vector<codegen::Program> programs_for_layer(const Spec& layer, const codegen::Target& target);

}  // namespace moejit::ops
