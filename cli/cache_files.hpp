// A cache's two kinds of file, kernels and tuning records: finding them, checking them, and merging them into a cache.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "cache/bundle.hpp"
#include "cli/options.hpp"

namespace moejit::cli {

/// Makes the default folder if it is missing, and throws if there is none.
[[nodiscard]] std::filesystem::path writable_folder(const runtime::Settings& settings);

/// The names of a cache's kernels and records, relative to it and sorted. Other files are left out.
[[nodiscard]] std::vector<std::string> cache_file_names(const std::filesystem::path& folder);
[[nodiscard]] bool is_kernel_name(std::string_view name);
[[nodiscard]] bool is_json_name(const std::filesystem::path& path);

/// Throws, with the reason alone.
[[nodiscard]] std::string read_cache_file(const std::filesystem::path& path);
/// Throws, with the reason alone, unless this is a sound kernel or record and `name` is its place in a cache.
void check_cache_file(const std::string& name, std::string_view bytes);

/// Of two files with one name the first stays, unless it is a record that got no tuning time. False if both are records
/// that did, and they differ.
bool add_file(cache::Files& files, const std::string& name, std::string bytes);

/// Adds the checked contents of a bundle, a record's .json file or a folder of those, each under its place in a cache.
void read_for_import(const std::filesystem::path& path, cache::Files& files);

struct Merged {
  int kernels = 0;
  int records = 0;
  int unchanged = 0;
  std::vector<std::string> kept;       ///< The cache's records that stay, though the given ones differ
  std::vector<std::string> set_aside;  ///< Where the records that were replaced are now
};

/// Changes nothing unless every file has first been written beside its place. No record is ever lost.
[[nodiscard]] Merged merge_into_cache(const runtime::Settings& settings, const cache::Files& files,
                                      bool replace_records);
/// Throws unless some layer has each of these records that got tuning time.
void require_in_cache(const runtime::Settings& settings, const cache::Files& files);
/// Names each record that was kept or set aside, on standard error.
void warn_of_conflicts(const Merged& merged);

}  // namespace moejit::cli
