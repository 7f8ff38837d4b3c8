// Runs generated kernels on the CPU, and throws a Failure at the first thing that a GPU might get wrong.
#pragma once

#include <cstdint>
#include <span>

#include "codegen/launch.hpp"
#include "tests/sim/memory.hpp"
#include "tests/sim/module.hpp"

namespace moejit::sim {

/// The seed decides how many blocks run at once, their order, every warp's pace and every copy's latency.
void simulate(Memory& memory, std::span<const Module> kernels, const codegen::Schedule& schedule, bool dependent_launch,
              std::uint64_t seed);

}  // namespace moejit::sim
