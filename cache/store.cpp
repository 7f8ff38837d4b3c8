#include "cache/store.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include "cache/entry.hpp"
#include "cache/file.hpp"

namespace moejit::cache {

namespace fs = std::filesystem;

/// The writable layer's size: measured once, before the first write, and then kept by adding.
struct Store::Usage {
  std::once_flag started;
  std::future<std::uint64_t> measuring;
  std::mutex mutex;  // Guards what follows, and taking the measure
  std::uint64_t total = 0;
  std::uint64_t own = 0;  // What this Store has added
};

Store::Store(Layers layers, Log log)
    : layers_(std::move(layers)), log_(std::move(log)), usage_(std::make_unique<Usage>()) {}

Store::~Store() = default;

bool Store::trusts_writable() const {
  if (layers_.writable.empty()) return false;
  if (!layers_.must_be_private) return true;
  struct stat status {};
  if (::stat(layers_.writable.c_str(), &status) != 0) return false;
  const bool owner_is_trusted = status.st_uid == ::geteuid() || status.st_uid == 0;
  if (owner_is_trusted && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0) return true;
  warn_once(
      fmt::format("the cache {} holds code and another user can write to it, so it is not used; make it yours alone, "
                  "or name a folder in MOEJIT_CACHE_DIR",
                  layers_.writable.native()));
  return false;
}

std::vector<fs::path> Store::folders() const {
  std::vector<fs::path> folders = layers_.read_only;
  if (trusts_writable()) folders.insert(folders.begin(), layers_.writable);
  return folders;
}

fs::path Store::writable() const {
  if (layers_.must_be_private && !layers_.writable.empty()) {
    std::error_code ignored;
    fs::create_directories(layers_.writable.parent_path(), ignored);
    ::mkdir(layers_.writable.c_str(), S_IRWXU);
  }
  return trusts_writable() ? layers_.writable : fs::path();
}

bool Store::find_file(const fs::path& name, const Accept& accept) const {
  return std::ranges::any_of(folders(), [&](const fs::path& folder) {
    if (folder.empty()) return false;
    const fs::path file = folder / name;
    const std::optional<std::string> bytes = read_file(file, Reading::use);
    if (!bytes && errno == EACCES && !warned_of_access_.test_and_set()) {
      log_(LogLevel::warning, fmt::format("this user may not read {}, so it is passed over; let it read all of {}",
                                          file.native(), folder.native()));
    }
    return bytes && accept(*bytes);
  });
}

bool Store::publish(const fs::path& name, const std::function<void(const fs::path&)>& write) const {
  const fs::path folder = writable();
  if (folder.empty()) {
    warn_once("there is no writable cache, so the next start repeats this work; name a folder in MOEJIT_CACHE_DIR");
    return false;
  }
  try {
    write(folder / name);
    return true;
  } catch (const std::system_error& error) {
    warn_once(fmt::format("{}; the next start repeats this work, unless MOEJIT_CACHE_DIR names a writable folder",
                          error.what()));
    return false;
  }
}

bool Store::publish_file(const fs::path& name, std::string_view bytes) const {
  return publish(name, [&](const fs::path& path) { StagedFile(path, bytes, /*durable=*/true).replace(); });
}

bool Store::publish_new_file(const fs::path& name, std::string_view bytes) const {
  return publish(name, [&](const fs::path& path) { StagedFile(path, bytes, /*durable=*/true).add(); });
}

bool Store::set_file_aside(const fs::path& name) const {
  return publish(name, [&](const fs::path& path) {
    if (const fs::path aside = set_aside(path); !aside.empty()) {
      log_(LogLevel::warning, fmt::format("a file of the cache's was replaced, and is now {}", aside.native()));
    }
  });
}

bool Store::find_entry(std::string_view key, const Accept& accept) const {
  return find_file(entry_name(key), [&](std::string_view bytes) {
    const OpenedEntry entry = open_entry(key, bytes);
    if (entry.state == EntryState::sound) return accept(entry.payload);
    log_(LogLevel::info, fmt::format("passing over a copy of cache entry {}: {}", key, describe(entry.state)));
    return false;
  });
}

bool Store::publish_entry(std::string_view key, std::string_view payload) const {
  expect_entries();
  const std::string bytes = seal_entry(key, payload);
  return publish(entry_name(key), [&](const fs::path& path) {
    StagedFile(path, bytes, /*durable=*/false).replace();
    keep_to_limit(counted_size(bytes.size()));
  });
}

void Store::expect_entries() const {
  if (layers_.writable.empty() || layers_.limit == no_limit) return;
  std::call_once(usage_->started, [&] {
    // Deferred where a container allows no more threads.
    usage_->measuring = std::async(std::launch::async | std::launch::deferred, entries_size, layers_.writable);
  });
}

void Store::keep_to_limit(std::uint64_t added) const {
  const std::scoped_lock lock(usage_->mutex);
  if (usage_->measuring.valid()) usage_->total = usage_->measuring.get();
  usage_->total += added;
  usage_->own += added;
  if (usage_->total <= layers_.limit) return;
  // With room to spare, so that the next writes do not each have to prune.
  const std::uint64_t goal = layers_.limit - layers_.limit / 20;
  usage_->total = prune(layers_.writable, goal).left;
  if (usage_->own > goal) {
    warn_once(
        fmt::format("the cache's limit of {} is too small for these kernels, so the next start compiles some "
                    "again; raise MOEJIT_CACHE_LIMIT",
                    size_text(layers_.limit)));
  }
}

void Store::warn_once(std::string_view message) const {
  if (!warned_.test_and_set()) log_(LogLevel::warning, message);
}

}  // namespace moejit::cache
