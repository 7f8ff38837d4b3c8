// One tuning record as the bytes of its file. docs/tuning.md gives the format.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "tuning/record.hpp"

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

/// Whether it is sound, and this release has its layer and its configs.
[[nodiscard]] bool is_usable_record(std::string_view bytes);

// A record's parts, for the files of a cache and the built-in records alike.

using Json = nlohmann::ordered_json;

/// Only the fields that differ from their defaults, so that a field added later leaves older records' keys alone.
[[nodiscard]] Json describe(const Spec& spec);
[[nodiscard]] std::string describe(const codegen::Target& target);
/// Empty if this release does not know a field or a value.
[[nodiscard]] std::optional<Spec> spec_from(const Json& fields);

/// The folder that holds one for each kind of hardware.
[[nodiscard]] std::filesystem::path records_folder(const Spec& spec, const codegen::Target& target);

/// The fields from `tokens` on.
[[nodiscard]] Json to_json(const Record& record);
/// Throws Fault::unsupported if this release cannot run its config.
[[nodiscard]] Record record_from(const Json& json, const Spec& spec, const codegen::Target& target);

}  // namespace moejit::tuning
