// Each command is a plain function over a struct, which main.cpp fills. It returns its exit status, or throws.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/model_set.hpp"

namespace moejit::cli {

struct DescribeOptions {
  ModelOptions model;
  bool json = false;
};
int describe(const DescribeOptions& options);

struct SourceOptions {
  ModelOptions model;
  std::string arch;
  int tokens = 0;
  std::string config;  ///< Empty for the default
  bool portable = false;
  bool json = false;
};
int source(const SourceOptions& options);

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

// The rest need a GPU, and exit with 1 after a wrong result.

/// Each one that is absent has the library's default.
struct FirstUseOptions {
  std::optional<bool> tune;
  std::optional<double> budget;
};

/// Of the random data. tuning::ProblemOptions explains them.
struct RoutingOptions {
  bool skewed = false;
  int block_rows = 0;
  int choices = 1;
};

struct RunOptions {
  ModelOptions model;
  KernelOptions kernels;
  FirstUseOptions first_use;
  RoutingOptions routing;
  int tokens = 0;
  std::optional<int> max_tokens;
  std::optional<int> repeats;
  bool check_only = false;
  bool json = false;
};
int run(const RunOptions& options);

struct TuneOptions {
  ModelSet models;
  KernelOptions kernels;
  std::optional<double> budget;  ///< Seconds for the whole command
  std::string histogram;         ///< A file; empty for uniform and skewed routing
  bool extras = true;
  bool quick = false;
  bool exhaustive = false;
  bool json = false;
};
int tune(const TuneOptions& options);

struct BenchOptions {
  ModelOptions model;  ///< With a suite, only `--weights`, which selects rows, and `--dtype`
  KernelOptions kernels;
  FirstUseOptions first_use;
  RoutingOptions routing;
  std::string suite;
  std::string as_weights;  ///< Replaces the format of the suite's chosen rows
  std::vector<std::string> layers;
  std::vector<int> tokens;
  std::vector<std::string> configs;   ///< Each a config, "default" or "@FILE"
  std::vector<std::string> variants;  ///< Each "FIELD=VALUE[,FIELD=VALUE]"
  bool candidates = false;
  bool profile_steps = false;
  bool csv = false;
  bool json = false;
};
int bench(const BenchOptions& options);

}  // namespace moejit::cli
