// Whole files, read with a limit and published in one step.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace moejit::cache {

/// Hundreds of times any cubin or record, so that a stray huge file is not read.
inline constexpr std::uint64_t max_file_bytes = 64 << 20;

/// Pruning goes by access times, so only a read that serves a plan should move one.
enum class Reading : int { use, inspection };

/// Empty, with the reason in errno, unless it is a readable regular file of at most `max_file_bytes`.
[[nodiscard]] std::optional<std::string> read_file(const std::filesystem::path& path,
                                                   Reading reading = Reading::inspection);

/// Renames a file to PATH.RANDOM.replaced, where no reader looks, and returns that. Empty if it has gone already.
/// Any other failure is a std::system_error.
[[nodiscard]] std::filesystem::path set_aside(const std::filesystem::path& path);

/// Bytes written beside their destination, as PATH.RANDOM.tmp. They are removed unless they are published.
/// Every failure is a std::system_error that names the destination.
class StagedFile {
 public:
  /// Makes the missing folders. `durable` waits for the disk, which a file with a checksum can do without.
  StagedFile(std::filesystem::path destination, std::string_view bytes, bool durable);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  /// A reader sees the old file or the new one.
  void replace() const;
  /// False, with nothing changed, if the destination exists.
  bool add() const;

 private:
  std::filesystem::path destination_;
  std::filesystem::path aside_;
};

}  // namespace moejit::cache
