// NVRTC, opened only when something has to be compiled. It needs no GPU.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "codegen/target.hpp"
#include "runtime/settings.hpp"

namespace moejit::runtime {

/// Any CUDA source. It may include the template headers by name.
struct Source {
  std::string name;  ///< The extern "C" entry point
  std::string text;
  std::string build_flags{};  ///< For the message of a miss, in place of the Compiler's own
};

struct Cubin {
  std::string bytes;
  int compiler_version = 0;  ///< 1000 x major + 10 x minor
  std::string log;           ///< Empty for a cubin that came from disk
};

/// A cubin loads on any driver of its own major version or a later one. 0 stands for no driver, which accepts all.
[[nodiscard]] constexpr bool driver_accepts(int driver_version, int compiler_version) {
  return driver_version == 0 || compiler_version / 1000 <= driver_version / 1000;
}

class Nvrtc {
 public:
  /// Throws a Failure with Fault::no_compiler unless there is one that knows the target and suits the driver.
  Nvrtc(const Settings& settings, const codegen::Target& target, int driver_version = 0);

  /// From any thread. Throws a Failure with Fault::compile that holds the log.
  [[nodiscard]] Cubin compile(const Source& source, std::span<const std::string> options) const;

  /// 1000 x major + 10 x minor
  [[nodiscard]] int version() const;

 private:
  struct Functions;
  std::shared_ptr<const Functions> functions_;
};

}  // namespace moejit::runtime
