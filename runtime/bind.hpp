#pragma once

#include <cstdint>

#include "moejit/moejit.h"
#include "moejit/spec.hpp"
#include "templates/args.hpp"

namespace moejit::runtime {

void check_token_count(std::int64_t tokens, int max_tokens);

/// Checks a call's described tensors and its workspace against the plan's spec, limit and GPU. It reads no tensor, and
/// allocates only to throw a Failure that names the tensor and the value.
[[nodiscard]] device::Args bind(const Spec& spec, int max_tokens, int device, const moejit_args& args);

}  // namespace moejit::runtime
