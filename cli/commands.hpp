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

}  // namespace moejit::cli
