// The options that have an environment variable as their default. Nothing else in the library reads the environment.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

#include "cache/store.hpp"
#include "codegen/target.hpp"

namespace moejit::runtime {

struct Source;
struct Cubin;

/// As constructed here, it touches no disk and logs nothing.
struct Settings {
  cache::Layers cache{};              ///< MOEJIT_CACHE_DIR, MOEJIT_CACHE_PATH and MOEJIT_CACHE_LIMIT
  bool tune = true;                   ///< MOEJIT_TUNE
  double tune_seconds = 6;            ///< The budget of a first-use search
  bool no_compile = false;            ///< MOEJIT_NO_COMPILE
  std::filesystem::path nvrtc{};      ///< MOEJIT_NVRTC: this library file and no other
  std::filesystem::path cuda_home{};  ///< CUDA_HOME
  Log log = discard_log;              ///< MOEJIT_LOG sends it to stderr
  /// Compiles in place of this process's NVRTC, which parses one source at a time.
  std::function<Cubin(const Source&, const codegen::Target&, int driver_version)> compile{};

  /// A folder that the user names keeps the user's own permissions.
  void set_cache_dir(const std::filesystem::path& folder) {
    cache.writable = folder;
    cache.must_be_private = false;
  }
  /// Folders with colons between them.
  void set_cache_path(std::string_view folders);
  /// Throws a Failure if kernels of this size are more than the writable cache may hold.
  void check_cache_holds(std::uint64_t bytes) const;
};

/// A size in bytes. The Failure for any other text gives `name`.
[[nodiscard]] std::uint64_t parse_limit(std::string_view name, std::string_view text);

/// Throws a Failure for a value that it does not understand.
[[nodiscard]] Settings settings_from_environment();

}  // namespace moejit::runtime
