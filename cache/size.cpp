#include "cache/size.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ctime>
#include <tuple>
#include <vector>

#include "cache/entry.hpp"
#include "cache/file.hpp"

namespace moejit::cache {
namespace {

namespace fs = std::filesystem;

/// Far longer than any write, or any difference between the clocks of machines that share a folder.
constexpr std::time_t abandoned_after_seconds = std::time_t{24} * 60 * 60;

struct StoredEntry {
  std::pair<std::time_t, long> last_used;
  std::string file;
  std::uint64_t size;

  [[nodiscard]] std::string_view key() const { return std::string_view(file).substr(0, 32); }
  /// KEY.RANDOM.tmp, as StagedFile names it.
  [[nodiscard]] bool is_staged() const { return file.size() == 32 + 17 + 4 && file.ends_with(".tmp"); }
};

/// The regular files that have an entry's name, or a staged one's.
std::vector<StoredEntry> survey(const fs::path& folder) {
  std::vector<StoredEntry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder, error); !error && file != fs::directory_iterator(); file.increment(error)) {
    StoredEntry entry{{}, file->path().filename(), 0};
    if (!is_key(entry.key()) || (entry.file != entry.key() && !entry.is_staged())) continue;
    struct stat status {};
    if (::lstat(file->path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    // A hit writes nothing, but Linux by default moves the access time once a day.
    entry.last_used = std::max(std::pair(status.st_atim.tv_sec, status.st_atim.tv_nsec),
                               std::pair(status.st_mtim.tv_sec, status.st_mtim.tv_nsec));
    entry.size = counted_size(static_cast<std::uint64_t>(status.st_size));
    entries.push_back(std::move(entry));
  }
  return entries;
}

std::uint64_t total_size(const std::vector<StoredEntry>& entries) {
  std::uint64_t total = 0;
  for (const StoredEntry& entry : entries) total += entry.size;
  return total;
}

}  // namespace

std::optional<std::uint64_t> parse_size(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (lower == "none") return no_limit;
  double bytes = -1;
  const char* end = lower.data() + lower.size();
  std::string_view unit(std::from_chars(lower.data(), end, bytes, std::chars_format::fixed).ptr, end);
  if (unit.starts_with(' ')) unit.remove_prefix(1);
  if (!unit.empty() && unit != "b") {
    const std::size_t power = std::string_view("kmgt").find(unit.front()) + 1;
    unit.remove_prefix(1);
    if (power == 0 || (!unit.empty() && unit != "b" && unit != "i" && unit != "ib")) return {};
    bytes *= std::pow(unit == "b" ? 1000 : 1024, power);
  }
  if (!(bytes >= 0 && bytes < 1e18)) return {};
  return static_cast<std::uint64_t>(bytes);
}

std::string size_text(std::uint64_t bytes) {
  if (bytes == no_limit) return "none";
  const auto size = static_cast<double>(bytes);
  if (size < 1e6) return fmt::format("{:.1f} kB", size / 1e3);
  return size < 1e9 ? fmt::format("{:.2f} MB", size / 1e6) : fmt::format("{:.2f} GB", size / 1e9);
}

std::uint64_t entries_size(const fs::path& cache) { return total_size(survey(cache / entries_folder)); }

Pruned prune(const fs::path& cache, std::uint64_t limit, const Keys& spared) {
  const fs::path folder = cache / entries_folder;
  std::vector<StoredEntry> entries = survey(folder);
  std::ranges::sort(entries, {}, [](const StoredEntry& entry) { return std::tie(entry.last_used, entry.file); });
  const std::time_t long_ago = std::time(nullptr) - abandoned_after_seconds;
  Pruned pruned{.left = total_size(entries)};
  for (const StoredEntry& entry : entries) {
    const bool unwanted =
        entry.is_staged() ? entry.last_used.first < long_ago : pruned.left > limit && !spared.contains(entry.key());
    if (!unwanted) continue;
    const fs::path file = folder / entry.file;
    const std::optional<std::string> bytes = read_file(file);
    if (!bytes || open_entry(entry.key(), *bytes).state == EntryState::unrecognised) {
      pruned.left -= entry.size;  // Gone already, or not ours to count
    } else if (::unlink(file.c_str()) == 0) {
      ++pruned.removed;
      pruned.freed += entry.size;
      pruned.left -= entry.size;
    }
  }
  return pruned;
}

}  // namespace moejit::cache
