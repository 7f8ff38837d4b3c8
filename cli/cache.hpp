// The commands that fill, inspect and move a cache. None needs a GPU. Each returns its exit status, or throws.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/tune_layers.hpp"

namespace moejit::cli {

struct BuildOptions {
  ModelSet models;
  KernelOptions kernels;
  std::vector<std::string> architectures;
  std::vector<std::string> records;  ///< Record files, folders of them, or bundles
  std::string op;                    ///< One stand-alone op, in place of a layer
  bool no_extras = false;
  bool json = false;
};
int build(const BuildOptions& options);

struct CacheOptions {
  std::string cache;                 ///< Empty for the default folder
  std::string file;                  ///< export and import
  std::optional<std::string> limit;  ///< prune
  bool replace_records = false;      ///< import
  bool json = false;
};
int list_cache(const CacheOptions& options);
int verify_cache(const CacheOptions& options);
int prune_cache(const CacheOptions& options);
int export_cache(const CacheOptions& options);
int import_cache(const CacheOptions& options);

}  // namespace moejit::cli
