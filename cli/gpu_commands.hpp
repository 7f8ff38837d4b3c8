// The commands that need a GPU. Each returns its exit status, which is 1 after a wrong result, or throws.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/tune_layers.hpp"

namespace moejit::cli {

/// Each one that is absent has the library's default.
struct FirstUseOptions {
  std::optional<bool> tune;
  std::optional<double> budget;
};

struct RunOptions {
  ModelOptions model;
  KernelOptions kernels;
  FirstUseOptions first_use;
  int tokens = 0;
  std::optional<int> max_tokens;
  std::optional<int> repeats;
  bool check_only = false;
  bool skew = false;
  int block_rows = 0;
  int choices = 1;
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
  std::string suite;
  std::string as_weights;  ///< Replaces the format of the suite's chosen rows
  std::vector<std::string> layers;
  std::vector<int> tokens;
  std::vector<std::string> configs;   ///< Each a config, "default" or "@FILE"
  std::vector<std::string> variants;  ///< Each "FIELD=VALUE[,FIELD=VALUE]"
  bool candidates = false;
  bool profile_steps = false;
  bool skew = false;
  int block_rows = 0;
  int choices = 1;
  bool csv = false;
  bool json = false;
};
int bench(const BenchOptions& options);

}  // namespace moejit::cli
