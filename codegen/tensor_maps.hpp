#pragma once

#include "codegen/launch.hpp"

namespace moejit::codegen {

/// What the wgmma kernel's TMA copies read, in the order of device::TensorMaps.
[[nodiscard]] std::array<TensorMapShape, device::TensorMaps::count> tensor_maps(const Program& program,
                                                                                const device::Params& params);

}  // namespace moejit::codegen
