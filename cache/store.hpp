// Files on disk, in layers. Every problem with them is a miss or a warning, never an error.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cache/log.hpp"
#include "cache/size.hpp"

namespace moejit::cache {

struct Layers {
  std::filesystem::path writable{};  ///< Searched first; empty for none
  std::vector<std::filesystem::path> read_only{};
  bool must_be_private = false;  ///< `writable` is made with mode 0700, and is passed over if others can write to it
  std::uint64_t limit = default_limit;  ///< Bytes of entries in `writable`
};

/// Safe to share between threads, and its folders between processes. It locks no file, so no process waits for another.
/// Finding writes nothing, and takes no longer in a large cache.
class Store {
 public:
  /// Returns false to have the search go on to the next layer.
  using Accept = std::function<bool(std::string_view bytes)>;

  Store(Layers layers, Log log);
  ~Store();

  /// Offers each layer's copy of a plain file, such as "records/KEY.json", until one is accepted.
  bool find_file(const std::filesystem::path& name, const Accept& accept) const;
  /// Writes aside, syncs and renames, so a reader sees the old file or the new one. False if it could not.
  bool publish_file(const std::filesystem::path& name, std::string_view bytes) const;
  /// The same, but a file that is already there stays, which counts as success.
  bool publish_new_file(const std::filesystem::path& name, std::string_view bytes) const;
  /// Frees a name in the writable layer. Its file stays beside it, where a warning says. False if it could not.
  bool set_file_aside(const std::filesystem::path& name) const;

  /// As `find_file`, for checksummed entries: `accept` sees only a payload that was stored under this very key.
  bool find_entry(std::string_view key, const Accept& accept) const;
  /// Prunes the writable layer if this takes it past its limit.
  bool publish_entry(std::string_view key, std::string_view payload) const;
  /// Starts measuring the writable layer in the background, so that `publish_entry` need not wait for that.
  void expect_entries() const;

  /// The folders that are searched, in order.
  [[nodiscard]] std::vector<std::filesystem::path> folders() const;
  /// Empty when nothing can be stored. A private folder is made now, if it is missing.
  [[nodiscard]] std::filesystem::path writable() const;

 private:
  struct Usage;

  [[nodiscard]] bool trusts_writable() const;
  bool publish(const std::filesystem::path& name, const std::function<void(const std::filesystem::path&)>& write) const;
  void keep_to_limit(std::uint64_t added) const;
  void warn_once(std::string_view message) const;

  Layers layers_;
  Log log_;
  std::unique_ptr<Usage> usage_;
  mutable std::atomic_flag warned_;
  mutable std::atomic_flag warned_of_access_;
};

}  // namespace moejit::cache
