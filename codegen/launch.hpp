// What to launch for one call. Nothing here allocates, locks or touches a GPU.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "codegen/source.hpp"
#include "templates/args.hpp"

namespace moejit::codegen {

inline constexpr std::size_t workspace_alignment = 16;

/// Enough for any config and any token count up to `tokens`. It is 0 for no tokens.
[[nodiscard]] std::size_t workspace_bytes(const Spec& spec, int tokens);

/// A tiled four-dimensional map of 16-bit elements, innermost dimension first, with the swizzle that is as wide as its
/// box, unit element strides and zeros outside the tensor. It is unused when `base` is null.
struct TensorMapShape {
  const void* base = nullptr;
  std::array<std::uint64_t, 4> sizes{};
  std::array<std::uint64_t, 3> stride_bytes{};  ///< Of dimensions 1 to 3
  std::array<std::uint32_t, 4> box{};
  bool packed = false;              ///< Elements have 8 bytes instead, and the box lands as it is, without the swizzle
  bool fetches_line_pairs = false;  ///< L2 fetches 256 bytes at a time instead of 128
};

struct Launch {
  int kernel = 0;  ///< An index into Program::kernels, which gives the threads and shared memory
  unsigned blocks = 0;
  int least_shared_bytes = 0;  ///< Up to Target::shared_bytes_to_limit(1)
};

/// Launched in order on one stream. Where the target has dependent launch, every launch allows it, the first too.
struct Schedule {
  device::Params params{};
  std::array<TensorMapShape, device::TensorMaps::count> maps{};
  std::array<Launch, 6> launches{};
  int launch_count = 0;
};

/// `multiprocessors` only sizes grids: the result is right whatever the GPU really has.
[[nodiscard]] Schedule schedule(const Program& program, const device::Args& args, void* workspace, int multiprocessors);

}  // namespace moejit::codegen
