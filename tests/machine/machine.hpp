// Where the tests of importing and of the ops run: on the simulator, or on the GPU through the shared library.
#pragma once

#include <memory>
#include <span>
#include <variant>

#include "moejit/import.hpp"
#include "moejit/ops.hpp"

namespace moejit::machine {

[[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes, bool writable);
/// Either way between host and machine.
void copy(void* to, const void* from, std::size_t bytes);

/// Runs one importer on every source, and finishes. Throws a std::runtime_error for what is refused.
void import_all(const Spec& spec, moejit_checkpoint kind, std::span<const moejit_source> sources,
                const moejit_args& layer);

void run_layer(const Spec& spec, const moejit_args& args);

/// In the order of OpKind.
using OpArgs = std::variant<TopKArgs, AlignArgs, TokenIndexArgs, ExpandArgs, ActivationArgs, SumArgs>;

/// Gives the op any workspace that it needs, full of rubbish. Throws a std::runtime_error for what is refused.
void run_op(const Spec& spec, OpArgs args, bool portable);

/// The simulator's ops change kernels at far smaller sizes, so that small cases reach them all.
[[nodiscard]] bool is_simulated();

}  // namespace moejit::machine
