// How much a cache's entries take, and making it less. Only files that are provably entries are ever removed.
#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace moejit::cache {

inline constexpr std::uint64_t default_limit = 1'000'000'000;
inline constexpr std::uint64_t no_limit = std::numeric_limits<std::uint64_t>::max();

/// Bytes, with an optional unit as in "500MB", "1.5GiB" or "2G", which is GiB; or "none". In any letter case.
[[nodiscard]] std::optional<std::uint64_t> parse_size(std::string_view text);
/// Such as "1.25 MB".
[[nodiscard]] std::string size_text(std::uint64_t bytes);

/// What a file counts for. Whole blocks, so that the limit bounds the number of files too.
[[nodiscard]] constexpr std::uint64_t counted_size(std::uint64_t bytes) { return (bytes / 4096 + 1) * 4096; }

[[nodiscard]] std::uint64_t entries_size(const std::filesystem::path& cache);

struct Pruned {
  int removed = 0;
  std::uint64_t freed = 0;
  std::uint64_t left = 0;
};

using Keys = std::set<std::string, std::less<>>;

/// Removes the entries that were used longest ago, but none that is spared, until at most `limit` bytes are left. It
/// also removes what killed writers left among them. Readers and other pruners may be at work.
Pruned prune(const std::filesystem::path& cache, std::uint64_t limit, const Keys& spared = {});

}  // namespace moejit::cache
