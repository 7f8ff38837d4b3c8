#pragma once

#include <string>

#include "moejit/spec.hpp"

namespace moejit::codegen {

/// Defines the form of wgmma that this spec's weights need, for tiles of up to `most_tokens`. templates/ptx/wgmma.hpp
/// has the macros, and the order of their operands.
[[nodiscard]] std::string wgmma_definition(const Spec& spec, int most_tokens);

}  // namespace moejit::codegen
