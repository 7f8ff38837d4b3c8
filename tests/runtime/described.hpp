// Right calls for any spec, at addresses that nothing reads.
#pragma once

#include <gmock/gmock.h>

#include <cstdint>

#include "moejit/moejit.hpp"

namespace moejit {

inline constexpr Spec small_spec{.experts = 8, .top_k = 2, .hidden = 128, .intermediate = 96};

/// Each place is far from every other.
inline void* far_address(int place, std::int64_t offset = 0) {
  return reinterpret_cast<void*>((std::int64_t{place} << 40) + offset);
}

/// Has only what a plain SwiGLU layer needs.
inline Args plain_call(const Spec& spec, int tokens, int gpu = 0) {
  const int experts = spec.local_experts > 0 ? spec.local_experts : spec.experts;
  Args args;
  args.input = tensor(far_address(1), spec.dtype, {tokens, spec.hidden}, gpu);
  args.logits = tensor(far_address(2), DType::fp32, {tokens, spec.experts}, gpu);
  args.gate_up = tensor(far_address(3), spec.dtype, {experts, 2 * spec.intermediate, spec.hidden}, gpu);
  args.down = tensor(far_address(4), spec.dtype, {experts, spec.hidden, spec.intermediate}, gpu);
  args.output = tensor(far_address(5), spec.dtype, {tokens, spec.hidden}, gpu);
  args.workspace = far_address(6);
  args.workspace_bytes = std::size_t{1} << 39;
  return args;
}

/// For a function that must throw, with each of these texts in its message.
template <class... Texts>
auto fails_with(const Texts&... texts) {
  return testing::ThrowsMessage<std::runtime_error>(testing::AllOf(testing::HasSubstr(texts)...));
}

}  // namespace moejit
