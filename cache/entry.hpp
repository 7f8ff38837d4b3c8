// The format of an entry: a line with the format's number and a checksum, then the payload.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace moejit::cache {

/// Whether `digest` could have written it.
[[nodiscard]] bool is_key(std::string_view text);

inline constexpr std::string_view entries_folder = "entries";
/// Relative to a cache's folder.
[[nodiscard]] std::filesystem::path entry_name(std::string_view key);

[[nodiscard]] std::string seal_entry(std::string_view key, std::string_view payload);

enum class EntryState : int {
  sound,
  damaged,       ///< Cut short, altered, or another key's
  other_format,  ///< A later release's
  unrecognised,  ///< It does not start as an entry does, so it may be somebody else's file
};

struct OpenedEntry {
  EntryState state;
  std::string_view payload{};  ///< Part of the given bytes; empty unless they are sound
};
[[nodiscard]] OpenedEntry open_entry(std::string_view key, std::string_view bytes);

/// Such as "it is cut short or altered".
[[nodiscard]] std::string_view describe(EntryState state);

}  // namespace moejit::cache
