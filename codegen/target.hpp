// The architecture that source is generated for. It holds nothing that only a GPU could tell, so a machine without one
// builds the same cubins.
#pragma once

#include <string>
#include <string_view>

namespace moejit::codegen {

/// Of each block's shared memory, for the driver.
inline constexpr int reserved_shared_bytes = 1024;

struct Target {
  int sm = 90;            ///< Compute capability, major x 10 + minor
  bool portable = false;  ///< Use only what sm_80 has

  [[nodiscard]] bool has_wgmma() const { return sm == 90 && !portable; }
  [[nodiscard]] bool has_dependent_launch() const { return sm >= 90 && !portable; }
  /// The most that one block can have.
  [[nodiscard]] int shared_bytes() const;
  /// The least that leaves an SM no room for more than so many blocks.
  [[nodiscard]] int shared_bytes_to_limit(int blocks) const;
  /// As NVRTC spells it: "sm_90a".
  [[nodiscard]] std::string arch() const;

  friend bool operator==(const Target&, const Target&) = default;
};

/// Throws a Failure for a GPU older than sm_80.
[[nodiscard]] Target target_for(int major, int minor, bool portable);
/// "sm_90" and "sm_90a" both mean the Hopper kernels.
[[nodiscard]] Target parse_target(std::string_view arch, bool portable);

}  // namespace moejit::codegen
