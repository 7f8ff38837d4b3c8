// Which of a model's layers have experts.
#pragma once

#include <string>
#include <vector>

#include "models/families.hpp"
#include "models/node.hpp"

namespace moejit::models {

enum class LayerKind { dense, routed, hash_routed };

struct LayerKinds {
  std::vector<LayerKind> kinds;  ///< At least one is not dense
  bool numbered = true;          ///< False when the config gives no layer count, so that `kinds` is only a sample
  std::string hash_source;
};

[[nodiscard]] LayerKinds read_layer_kinds(const Node& config, const Family& family);

}  // namespace moejit::models
