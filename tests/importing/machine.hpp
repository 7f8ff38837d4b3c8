// Where the tests run. One program defines these for the simulator, and another for the GPU and the shared library.
#pragma once

#include <memory>
#include <span>

#include "moejit/import.hpp"

namespace moejit::importing::test {

[[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes, bool writable);
/// Either way between host and machine.
void copy(void* to, const void* from, std::size_t bytes);

/// Runs one importer on every source, and finishes. Throws a std::runtime_error for what is refused.
void import_all(const Spec& spec, moejit_checkpoint kind, std::span<const moejit_source> sources,
                const moejit_args& layer);

void run_layer(const Spec& spec, const moejit_args& args);

}  // namespace moejit::importing::test
