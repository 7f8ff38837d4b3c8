// One tuning record as the bytes of its file. docs/tuning.md gives the format.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "codegen/config.hpp"

namespace moejit::tuning {

inline constexpr int record_file_format = 1;
inline constexpr std::size_t max_record_bytes = 1 << 14;

/// What a record is about.
struct RecordSubject {
  std::filesystem::path file;  ///< Where it belongs, relative to a cache's folder
  std::optional<Spec> spec;    ///< Empty if it has a field or a value that only a later release knows
  codegen::Target target;
  int tokens = 0;      ///< The upper end of its range
  bool tried = false;  ///< False for a range that got no time, whose record only says not to search again
};

/// Throws a Failure that gives the reason, but no file name, for bytes that are oversized, truncated, corrupt or of a
/// newer format. A config that this release lacks is no fault.
[[nodiscard]] RecordSubject check_record(std::string_view bytes);

}  // namespace moejit::tuning
