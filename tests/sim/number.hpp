// The values of the narrow types' codes.
#pragma once

#include "args.hpp"

namespace moejit::sim {

/// A code that is NaN in the table of every type, int8 too.
inline constexpr device::u16 not_a_number = 0xFFFF;

/// A table with the value of each code of bf16, fp16, e4m3 or int8.
[[nodiscard]] const float* values_of(device::Type type);

}  // namespace moejit::sim
