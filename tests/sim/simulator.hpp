// Runs generated kernels on the CPU, and throws a Failure at the first thing that a GPU might get wrong.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "codegen/launch.hpp"
#include "tests/sim/memory.hpp"
#include "tests/sim/module.hpp"

namespace moejit::sim {

/// The seed decides how many blocks run at once, their order, every warp's pace and every copy's latency.
void simulate(Memory& memory, std::span<const Module> kernels, const codegen::Schedule& schedule, bool dependent_launch,
              std::uint64_t seed);

/// Calls a kernel's entry point with its parameters.
using KernelCall = std::function<void(void* entry)>;
void simulate_launch(Memory& memory, const Module& kernel, const KernelCall& call, int blocks, std::uint64_t seed);

/// One ordinary launch of a kernel that takes a parameter of its own.
template <class Parameter>
void simulate(Memory& memory, const Module& kernel, const Parameter& parameter, int blocks, std::uint64_t seed = 0) {
  simulate_launch(
      memory, kernel, [&](void* entry) { reinterpret_cast<void (*)(Parameter)>(entry)(parameter); }, blocks, seed);
}

}  // namespace moejit::sim
