// Several models at several shardings, as the distinct Specs that they come to.
#pragma once

#include <string>
#include <vector>

#include "cli/options.hpp"

namespace moejit::cli {

/// Every model at every pair of a `tp` and an `ep`, which replace those of `model.shard`.
struct ModelSet {
  ModelOptions model;
  std::vector<int> tp{1};
  std::vector<int> ep{1};
  int max_tokens = 16384;
};

struct NamedSpec {
  std::string name;  ///< Such as "qwen3-30b tp4", or "qwen3-30b tp4 down GEMM"
  Spec spec;
  int max_tokens = 0;
};

/// Those of every rank, unless the options name one, and all buildable. Among several shardings, one that a model does
/// not allow is left out with a warning; a model that allows none is a Failure.
[[nodiscard]] std::vector<NamedSpec> distinct_layers(const ModelSet& models);

/// The layers as an engine calls them that routes, and runs the shared expert, by itself. Each once, and none that is
/// among the layers.
[[nodiscard]] std::vector<NamedSpec> distinct_routed_experts(const std::vector<NamedSpec>& layers);

/// The layers' stand-alone grouped GEMMs, each once. They take a row for each slot, so their `max_tokens` is larger.
[[nodiscard]] std::vector<NamedSpec> distinct_grouped_gemms(const std::vector<NamedSpec>& layers);

}  // namespace moejit::cli
