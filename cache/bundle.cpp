#include "cache/bundle.hpp"

#include <archive.h>
#include <archive_entry.h>
#include <fmt/format.h>
#include <zlib.h>

#include <cerrno>
#include <charconv>
#include <cstring>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cache/file.hpp"
#include "cache/key.hpp"

namespace moejit::cache {
namespace {

/// Later formats must keep the first member's name, and the start of its text up to the number.
constexpr const char* manifest_name = "moejit-bundle";
constexpr std::string_view manifest_mark = "moejit-bundle ";
constexpr int bundle_format = 1;

/// A tar header, and the most padding.
constexpr std::uint64_t member_overhead = 1024;

template <class... Values>
[[noreturn]] void refuse(fmt::format_string<Values...> reason, Values&&... values) {
  throw std::runtime_error(fmt::format(reason, std::forward<Values>(values)...));
}

[[noreturn]] void refuse_damaged(std::string_view sign) {
  refuse("it is cut short, damaged or not a bundle ({}); copy or export it again", sign);
}

void check_bytes(std::uint64_t bytes) {
  if (bytes <= max_bundle_bytes) return;
  refuse("a bundle may hold {} bytes, and this has at least {}; export fewer kernels", max_bundle_bytes, bytes);
}

void check_count(std::size_t files) {
  if (files <= max_bundle_files) return;
  refuse("a bundle may hold {} files, and this has at least {}; export fewer kernels", max_bundle_files, files);
}

std::string manifest_of(const Files& files) {
  std::vector<std::string_view> parts;
  for (const auto& [name, bytes] : files) parts.insert(parts.end(), {name, bytes});
  return fmt::format("{}{} {}\n", manifest_mark, bundle_format, digest(parts));
}

void check_format(std::string_view manifest) {
  int format = 0;
  if (manifest.starts_with(manifest_mark)) {
    std::from_chars(manifest.begin() + manifest_mark.size(), manifest.end(), format);
  }
  if (format > bundle_format) {
    refuse("its format is {}, newer than {}, which this release reads; upgrade moejit", format, bundle_format);
  }
  if (format != bundle_format) refuse_damaged("it does not give its format");
}

using GzipFile = std::unique_ptr<gzFile_s, decltype(&gzclose)>;

struct Member {
  std::string name;
  std::string bytes;
};

/// zlib undoes the gzip, since libarchive's own filter does not check the trailer.
class TarReader {
 public:
  explicit TarReader(const std::filesystem::path& path) : file_(gzopen(path.c_str(), "rbe"), gzclose) {
    if (!file_) refuse("{}", std::strerror(errno));
    archive_read_support_format_tar(tar_.get());
    // Reads to the very end, so that nothing after the archive goes unnoticed.
    check(archive_read_set_options(tar_.get(), "tar:read_concatenated_archives"));
    check(archive_read_open(tar_.get(), this, nullptr, inflate_more, nullptr));
  }

  std::optional<Member> next() {
    archive_entry* header = nullptr;
    const int status = archive_read_next_header(tar_.get(), &header);
    check(status == ARCHIVE_EOF ? ARCHIVE_OK : status);
    if (status == ARCHIVE_EOF) return {};
    const char* name = archive_entry_pathname(header);
    Member member{name != nullptr ? name : "", {}};
    if (archive_entry_filetype(header) != AE_IFREG || archive_entry_hardlink(header) != nullptr ||
        archive_entry_sparse_count(header) != 0) {
      refuse_damaged(quoted_name(member.name) + " is not a plain file");
    }
    const la_int64_t size = archive_entry_size(header);
    if (size < 0 || std::cmp_greater(size, max_file_bytes)) {
      refuse("{} has {} bytes, and a file in a cache may have at most {}", quoted_name(member.name), size,
             max_file_bytes);
    }
    member.bytes.resize(static_cast<std::size_t>(size));
    if (archive_read_data(tar_.get(), member.bytes.data(), member.bytes.size()) != size) check(ARCHIVE_FATAL);
    return member;
  }

 private:
  static la_ssize_t inflate_more(archive* /*tar*/, void* self, const void** data) {
    TarReader& reader = *static_cast<TarReader*>(self);
    *data = reader.buffer_.data();
    const int count = gzread(reader.file_.get(), reader.buffer_.data(), static_cast<unsigned>(reader.buffer_.size()));
    if (count > 0) reader.inflated_ += static_cast<unsigned>(count);
    return reader.inflated_ > max_bundle_bytes ? -1 : count;
  }

  void check(int status) const {
    check_bytes(inflated_);
    int zlib_status = Z_OK;
    gzerror(file_.get(), &zlib_status);
    if (zlib_status != Z_OK) refuse_damaged(zlib_status == Z_BUF_ERROR ? "it ends early" : "it cannot be unzipped");
    if (status != ARCHIVE_OK) refuse_damaged("it is not a whole tar archive");
  }

  GzipFile file_;
  std::vector<char> buffer_ = std::vector<char>(1 << 16);
  std::uint64_t inflated_ = 0;
  std::unique_ptr<archive, decltype(&archive_read_free)> tar_{archive_read_new(), archive_read_free};
};

}  // namespace

std::string quoted_name(std::string_view name) {
  std::string text = "\"";
  for (const unsigned char byte : name) {
    const bool is_plain = byte >= ' ' && byte <= '~' && byte != '"' && byte != '\\';
    text += is_plain ? std::string(1, static_cast<char>(byte)) : fmt::format("\\x{:02x}", byte);
  }
  return text + '"';
}

std::string pack_bundle(const Files& files) {
  std::uint64_t total = 32 * member_overhead;  // The manifest, and the archive's end
  for (const auto& [name, bytes] : files) total += bytes.size() + member_overhead;
  check_bytes(total);
  check_count(files.size());

  std::string packed;
  const std::unique_ptr<archive, decltype(&archive_write_free)> tar(archive_write_new(), archive_write_free);
  const auto check = [&](la_ssize_t status) {
    if (status < 0) refuse("{}", archive_error_string(tar.get()));
  };
  const auto append = [](archive* /*tar*/, void* to, const void* data, std::size_t size) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(data), size);
    return static_cast<la_ssize_t>(size);
  };
  check(archive_write_set_format_ustar(tar.get()));
  check(archive_write_add_filter_gzip(tar.get()));
  check(archive_write_set_options(tar.get(), "gzip:!timestamp"));
  check(archive_write_set_bytes_in_last_block(tar.get(), 1));
  check(archive_write_open(tar.get(), &packed, nullptr, append, nullptr));
  const auto add = [&](const char* name, std::string_view bytes) {
    const std::unique_ptr<archive_entry, decltype(&archive_entry_free)> header(archive_entry_new(), archive_entry_free);
    archive_entry_set_pathname(header.get(), name);
    archive_entry_set_mode(header.get(), AE_IFREG | 0644);
    archive_entry_set_size(header.get(), std::ssize(bytes));
    check(archive_write_header(tar.get(), header.get()));
    check(archive_write_data(tar.get(), bytes.data(), bytes.size()));
  };
  add(manifest_name, manifest_of(files));
  for (const auto& [name, bytes] : files) add(name.c_str(), bytes);
  check(archive_write_close(tar.get()));
  return packed;
}

bool starts_as_bundle(const std::filesystem::path& path) {
  // A tar archive starts with its first member's name.
  const GzipFile file(gzopen(path.c_str(), "rbe"), gzclose);
  const std::string wanted = manifest_name + std::string(1, '\0');
  std::string start(wanted.size(), ' ');
  if (file) gzread(file.get(), start.data(), static_cast<unsigned>(start.size()));
  return start == wanted;
}

Files read_bundle(const std::filesystem::path& path, const CheckFile& check) {
  std::error_code unknown;  // Such as a pipe's size
  if (const std::uintmax_t size = std::filesystem::file_size(path, unknown); !unknown) check_bytes(size);
  TarReader reader(path);
  const std::optional<Member> manifest = reader.next();
  if (!manifest || manifest->name != manifest_name) refuse_damaged("it does not start with a manifest");
  check_format(manifest->bytes);
  Files files;
  while (std::optional<Member> member = reader.next()) {
    check_count(files.size() + 1);
    check(member->name, member->bytes);
    if (!files.try_emplace(member->name, std::move(member->bytes)).second) {
      refuse_damaged(fmt::format("it has {} twice", quoted_name(member->name)));
    }
  }
  if (manifest->bytes != manifest_of(files)) refuse_damaged("its files do not match its checksum");
  return files;
}

}  // namespace moejit::cache
