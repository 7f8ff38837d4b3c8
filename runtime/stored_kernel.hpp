#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <string_view>

namespace moejit::runtime {

/// An entry's payload: a line such as "13000 sm_90a moejit_sum", then the cubin.
struct StoredKernel {
  int compiler_version = 0;
  std::string_view arch;  ///< This and the name are empty in the first release's entries
  std::string_view name;
  std::string_view cubin;
};

[[nodiscard]] inline std::string payload_of(const StoredKernel& kernel) {
  return fmt::format("{} {} {}\n{}", kernel.compiler_version, kernel.arch, kernel.name, kernel.cubin);
}

[[nodiscard]] inline StoredKernel stored_kernel(std::string_view payload) {
  std::string_view line = payload.substr(0, payload.find('\n'));
  const auto next_word = [&] {
    const std::string_view word = line.substr(0, line.find(' '));
    line.remove_prefix(std::min(word.size() + 1, line.size()));
    return word;
  };
  int version = 0;
  const std::string_view number = next_word();
  std::from_chars(number.begin(), number.end(), version);
  return {version, next_word(), next_word(), payload.substr(payload.find('\n') + 1)};
}

}  // namespace moejit::runtime
