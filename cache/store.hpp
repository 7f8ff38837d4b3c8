// Files on disk, in layers. Every problem with them is a miss or a warning, never an error.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/log.hpp"

namespace moejit::cache {

struct Layers {
  std::filesystem::path writable{};  ///< Searched first; empty for none
  std::vector<std::filesystem::path> read_only{};
  bool must_be_private = false;  ///< `writable` is made with mode 0700, and is passed over if others can write to it
};

/// Safe to share between threads, and its folders between processes. It takes no locks, so nobody waits for anybody.
class Store {
 public:
  /// Returns false to have the search go on to the next layer.
  using Accept = std::function<bool(std::string_view bytes)>;

  Store(Layers layers, Log log);

  /// Offers each layer's copy of a plain file, such as "records/KEY.json", until one is accepted.
  bool find_file(const std::filesystem::path& name, const Accept& accept) const;
  /// Writes aside, syncs and renames, so a reader sees the old file or the new one. False if it could not.
  bool publish_file(const std::filesystem::path& name, std::string_view bytes) const;

  /// The same for checksummed entries: `accept` sees only a payload that was stored under this very key.
  bool find_entry(std::string_view key, const Accept& accept) const;
  bool publish_entry(std::string_view key, std::string_view payload) const;

  /// Empty when nothing can be stored.
  [[nodiscard]] const std::filesystem::path& writable() const { return layers_.writable; }

 private:
  void warn_once(std::string_view message) const;

  Layers layers_;
  Log log_;
  mutable std::atomic_flag warned_;
};

}  // namespace moejit::cache
