// The commands that need no GPU. Each returns its exit status, or throws.
#pragma once

#include <string>

#include "cli/options.hpp"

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
  ModelOptions model;
  KernelOptions kernels;
  std::string arch;
  int max_tokens = 16384;
  bool json = false;
};
int build(const BuildOptions& options);

}  // namespace moejit::cli
