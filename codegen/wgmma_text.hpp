#pragma once

#include <string>

#include "moejit/spec.hpp"

namespace moejit::codegen {

/// The use of MOEJIT_DEFINE_WGMMA, from templates/ptx/wgmma.hpp, for tiles of up to `most_tokens`.
[[nodiscard]] std::string wgmma_definition(DType dtype, int most_tokens);

}  // namespace moejit::codegen
