#include "cache/entry.hpp"

#include <fmt/format.h>

#include <charconv>

#include "cache/key.hpp"

namespace moejit::cache {
namespace {

constexpr std::string_view entry_mark = "moejit-entry ";
constexpr int entry_format = 1;

/// The checksum covers the key too, so another key's entry does not pass.
std::string entry_header(std::string_view key, std::string_view payload) {
  return fmt::format("{}{} {}\n", entry_mark, entry_format, digest_of(key, payload));
}

}  // namespace

bool is_key(std::string_view text) {
  return text.size() == 32 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::filesystem::path entry_name(std::string_view key) { return std::filesystem::path(entries_folder) / key; }

std::string seal_entry(std::string_view key, std::string_view payload) {
  return entry_header(key, payload).append(payload);
}

OpenedEntry open_entry(std::string_view key, std::string_view bytes) {
  if (!bytes.starts_with(entry_mark)) {
    // Entries are not synced, so a power cut can leave one that has its length but only zeros.
    const bool is_remnant = entry_mark.starts_with(bytes) || bytes.find_first_not_of('\0') == std::string_view::npos;
    return {is_remnant ? EntryState::damaged : EntryState::unrecognised};
  }
  int format = 0;
  std::from_chars(bytes.begin() + entry_mark.size(), bytes.end(), format);
  if (format > entry_format) return {EntryState::other_format};
  const std::string_view header = bytes.substr(0, bytes.find('\n') + 1);
  const std::string_view payload = bytes.substr(header.size());
  if (header != entry_header(key, payload)) return {EntryState::damaged};
  return {EntryState::sound, payload};
}

std::string_view describe(EntryState state) {
  switch (state) {
    case EntryState::sound: return "it is sound";
    case EntryState::damaged: return "it is cut short or altered";
    case EntryState::other_format: return "its format is newer than 1, which this release reads";
    default: return "it does not start as a kernel's entry does";
  }
}

}  // namespace moejit::cache
