#include "cache/file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

namespace moejit::cache {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() { return {errno, std::generic_category()}; }

void check_written(std::error_code error, const fs::path& path) {
  if (error) throw std::system_error(error, "cannot write " + path.native());
}

/// PATH.RANDOM.EXTENSION, with 16 hexadecimal digits. Process ids repeat between containers that share a volume.
fs::path unique_name_beside(const fs::path& path, std::string_view extension) {
  std::random_device random;
  return fmt::format("{}.{:08x}{:08x}.{}", path.native(), random(), random(), extension);
}

std::optional<std::string> read_open_file(int file) {
  struct stat status {};
  if (::fstat(file, &status) != 0) return {};
  if (!S_ISREG(status.st_mode) || std::cmp_greater(status.st_size, max_file_bytes)) {
    errno = S_ISREG(status.st_mode) ? EFBIG : S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
    return {};
  }
  std::string bytes(static_cast<std::size_t>(status.st_size), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::read(file, bytes.data() + done, bytes.size() - done);
    if (count < 0 && errno != EINTR) return {};
    if (count == 0) bytes.resize(done);
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  return bytes;
}

std::error_code write_new_file(const fs::path& path, std::string_view bytes, bool durable) {
  const int file = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return last_error();
  std::error_code error;
  while (!bytes.empty() && !error) {
    const ssize_t written = ::write(file, bytes.data(), bytes.size());
    if (written >= 0) bytes.remove_prefix(static_cast<std::size_t>(written));
    if (written < 0 && errno != EINTR) error = last_error();
  }
  // EINVAL only says that this file system cannot sync.
  if (!error && durable && ::fsync(file) != 0 && errno != EINVAL) error = last_error();
  if (::close(file) != 0 && !error) error = last_error();
  return error;
}

}  // namespace

std::optional<std::string> read_file(const fs::path& path, Reading reading) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // Opening a pipe would wait
  if (file < 0) return {};
  ::fcntl(file, F_SETFL, reading == Reading::inspection ? O_NOATIME : 0);  // Only the owner may, and none need
  std::optional<std::string> bytes = read_open_file(file);
  const int reason = errno;
  ::close(file);
  errno = reason;
  return bytes;
}

fs::path set_aside(const fs::path& path) {
  fs::path aside = unique_name_beside(path, "replaced");
  if (::rename(path.c_str(), aside.c_str()) == 0) return aside;
  if (errno != ENOENT) check_written(last_error(), path);
  return {};
}

StagedFile::StagedFile(fs::path destination, std::string_view bytes, bool durable)
    : destination_(std::move(destination)), aside_(unique_name_beside(destination_, "tmp")) {
  std::error_code error;
  if (destination_.has_parent_path()) fs::create_directories(destination_.parent_path(), error);
  if (!error) error = write_new_file(aside_, bytes, durable);
  if (error) ::unlink(aside_.c_str());
  check_written(error, destination_);
}

StagedFile::~StagedFile() { ::unlink(aside_.c_str()); }

void StagedFile::replace() const {
  if (::rename(aside_.c_str(), destination_.c_str()) != 0) check_written(last_error(), destination_);
}

bool StagedFile::add() const {
  if (::link(aside_.c_str(), destination_.c_str()) == 0) return true;
  if (errno == EEXIST || ::access(destination_.c_str(), F_OK) == 0) return false;
  replace();  // This file system has no hard links
  return true;
}

}  // namespace moejit::cache
