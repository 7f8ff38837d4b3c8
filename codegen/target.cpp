#include "codegen/target.hpp"

#include <charconv>

#include "codegen/error.hpp"

namespace moejit::codegen {

int Target::shared_bytes() const {
  // From the CUDA Programming Guide's table of compute capabilities. 99 KB is the least that any of them allows.
  if (sm == 80 || sm == 87) return 163 * 1024;
  if (sm >= 90 && sm < 120) return (portable ? 163 : 227) * 1024;
  return 99 * 1024;
}

int Target::shared_bytes_to_limit(int blocks) const {
  return (shared_bytes() + reserved_shared_bytes) / (blocks + 1) - reserved_shared_bytes + 1;
}

std::string Target::arch() const { return fmt::format("sm_{}{}", sm, has_wgmma() ? "a" : ""); }

Target target_for(int major, int minor, bool portable) {
  if (major < 8) {
    throw Failure(Fault::unsupported, "the architecture is sm_{}{}; the kernels need sm_80 or newer", major, minor);
  }
  return {.sm = major * 10 + minor, .portable = portable};
}

Target parse_target(std::string_view arch, bool portable) {
  std::string_view digits = arch;
  if (digits.starts_with("sm_")) digits.remove_prefix(3);
  if (digits.ends_with('a')) digits.remove_suffix(1);
  int sm = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), sm);
  if (error != std::errc{} || end != digits.end() || sm < 10 || sm > 999) {
    throw Failure(Fault::invalid_argument, "the architecture is '{}'; write it like sm_80, sm_90a or sm_120", arch);
  }
  return target_for(sm / 10, sm % 10, portable);
}

}  // namespace moejit::codegen
