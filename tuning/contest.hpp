// A search on the GPU: compiles candidates in the background, and checks and times them on a random problem.
#pragma once

#include <span>
#include <vector>

#include "runtime/program.hpp"
#include "tuning/record.hpp"
#include "tuning/search.hpp"

namespace moejit::tuning {

/// The program from attempts that are parallel to its kernels. Rethrows a compile's error.
[[nodiscard]] runtime::LoadedProgram load_attempt(const runtime::Device& device, const codegen::Program& program,
                                                  std::span<const runtime::Compiler::Attempt> attempts);

/// `config` is that of the verdict's rank, and `fault` the range's first failure. If no candidate passed and one
/// failed, it throws Fault::internal: a result that is known to be wrong must not be served.
[[nodiscard]] Record record_of(int range_end, const codegen::Config& config, const Verdict& verdict,
                               std::string_view fault);

/// One record for each of `range_ends`. Throws a Failure if the problem does not fit or the GPU faults, and as
/// `record_of` does.
[[nodiscard]] std::vector<Record> hold_contest(const runtime::Device& device, runtime::Compiler& compiler,
                                               const Spec& spec, std::span<const int> range_ends,
                                               double budget_seconds);

}  // namespace moejit::tuning
