// Small configs from a few keys, and what the reader made of them as text.
#pragma once

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "models/config.hpp"

namespace moejit::models {

/// Later keys replace earlier ones.
inline std::string config_text(std::string_view type, std::string_view keys = R"("top_k": 50)") {
  return fmt::format(R"({{"model_type": "{}", "num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 2,
      "hidden_size": 64, "moe_intermediate_size": 96, "intermediate_size": 18432, {}}})",
                     type, keys);
}

inline Model read_text(std::string_view text) { return read_config(Node::parse(text), Node()); }
inline Model read_keys(std::string_view type, std::string_view keys) { return read_text(config_text(type, keys)); }

template <class Function>
std::string error_of(Function function) {
  try {
    function();
  } catch (const Failure& failure) {
    return failure.what();
  }
  return "no error";
}

inline std::string note_of(const Layer& layer) { return layer.left_out.value_or(LeftOut{}).note; }

/// "bf16 0,1; int4 2".
inline std::string formats_of(const Model& model) {
  std::vector<std::string> parts;
  for (const Layer& layer : model.layers) {
    parts.push_back(fmt::format("{} {}", codegen::weights_name(layer.spec), fmt::join(layer.indices, ",")));
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

}  // namespace moejit::models
