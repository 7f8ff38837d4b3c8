#include "cache/store.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <random>
#include <system_error>
#include <utility>

#include "cache/key.hpp"

namespace moejit::cache {
namespace {

namespace fs = std::filesystem;

/// Hundreds of times any cubin or record, so that a stray huge file is not read.
constexpr std::uintmax_t max_file_bytes = 64 << 20;

fs::path entry_name(std::string_view key) { return fs::path("entries") / key; }

/// The checksum covers the key too, so another key's entry does not pass.
std::string entry_header(std::string_view key, std::string_view payload) {
  return fmt::format("moejit-entry 1 {}\n", digest_of(key, payload));
}

std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);  // Fails for a pipe, which opening would wait on
  if (error || size > max_file_bytes) return {};
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  // The size of what was opened: the name may have passed to another file meanwhile.
  const std::streamoff opened_size = file.tellg();
  if (!std::in_range<std::size_t>(opened_size) || std::cmp_greater(opened_size, max_file_bytes)) return {};
  std::string bytes(static_cast<std::size_t>(opened_size), '\0');
  if (!file.seekg(0).read(bytes.data(), opened_size)) return {};
  return bytes;
}

std::error_code last_error() { return {errno, std::generic_category()}; }

std::error_code write_new_file(const fs::path& path, std::string_view bytes) {
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return last_error();
  std::error_code error;
  while (!bytes.empty() && !error) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written >= 0) bytes.remove_prefix(static_cast<std::size_t>(written));
    if (written < 0 && errno != EINTR) error = last_error();
  }
  // EINVAL only says that this file system cannot sync.
  if (!error && ::fsync(file) != 0 && errno != EINVAL) error = last_error();
  if (::close(file) != 0 && !error) error = last_error();
  return error;
}

/// Makes the folder if it is missing. One that cannot be made is left for the first write to report.
bool is_open_to_others(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  ::mkdir(folder.c_str(), S_IRWXU);
  struct stat status {};
  if (::stat(folder.c_str(), &status) != 0) return false;
  const bool owner_is_trusted = status.st_uid == ::geteuid() || status.st_uid == 0;
  return !owner_is_trusted || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0;
}

}  // namespace

Store::Store(Layers layers, Log log) : layers_(std::move(layers)), log_(std::move(log)) {
  if (layers_.must_be_private && !layers_.writable.empty() && is_open_to_others(layers_.writable)) {
    warn_once(
        fmt::format("the cache {} holds code and another user can write to it, so it is not used; make it yours alone, "
                    "or name a folder in MOEJIT_CACHE_DIR",
                    layers_.writable.native()));
    layers_.writable.clear();
  }
}

bool Store::find_file(const fs::path& name, const Accept& accept) const {
  const auto found_in = [&](const fs::path& folder) {
    const std::optional<std::string> bytes = folder.empty() ? std::nullopt : read_file(folder / name);
    return bytes && accept(*bytes);
  };
  return found_in(layers_.writable) || std::any_of(layers_.read_only.begin(), layers_.read_only.end(), found_in);
}

bool Store::publish_file(const fs::path& name, std::string_view bytes) const {
  if (layers_.writable.empty()) {
    warn_once("there is no writable cache, so the next start repeats this work; name a folder in MOEJIT_CACHE_DIR");
    return false;
  }
  const fs::path path = layers_.writable / name;
  // Process ids repeat between containers that share a volume.
  std::random_device random;
  const fs::path aside = fmt::format("{}.{:08x}{:08x}.tmp", path.native(), random(), random());
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error) error = write_new_file(aside, bytes);
  if (!error) fs::rename(aside, path, error);
  if (!error) return true;
  ::unlink(aside.c_str());
  warn_once(
      fmt::format("cannot write {}: {}; the next start repeats this work, unless MOEJIT_CACHE_DIR names a "
                  "writable folder",
                  path.native(), error.message()));
  return false;
}

bool Store::find_entry(std::string_view key, const Accept& accept) const {
  return find_file(entry_name(key), [&](std::string_view bytes) {
    const std::string_view header = bytes.substr(0, bytes.find('\n') + 1);
    const std::string_view payload = bytes.substr(header.size());
    if (header == entry_header(key, payload)) return accept(payload);
    log_(LogLevel::info, fmt::format("passing over a damaged copy of cache entry {}", key));
    return false;
  });
}

bool Store::publish_entry(std::string_view key, std::string_view payload) const {
  return publish_file(entry_name(key), entry_header(key, payload).append(payload));
}

void Store::warn_once(std::string_view message) const {
  if (!warned_.test_and_set()) log_(LogLevel::warning, message);
}

}  // namespace moejit::cache
