// What a config.json leaves unsaid: each model_type's arithmetic, and which keys can change it.
#pragma once

#include <string_view>
#include <vector>

#include "moejit/spec.hpp"

namespace moejit::models {

using Names = std::vector<std::string_view>;

struct SharedExpert {
  Names keys{};          ///< None for a family without one
  bool counted = false;  ///< The key holds a number of routed widths, not a width
  int fallback = 0;      ///< The key's value when it is absent
};

/// Defaults are those of the family's config class in Hugging Face transformers.
struct Family {
  Names model_types;
  Spec maths;
  Names configurable{};  ///< The fields of `maths` that are only defaults, which a key may replace
  std::string_view width_key = "moe_intermediate_size";
  SharedExpert shared{};
  int dense_layers = 0;          ///< How many layers at the start have no experts, unless a key says
  int hash_layers = 0;           ///< How many layers at the start are hash-routed, unless a key says
  bool mixer_layers = false;     ///< Each layer is one of attention, Mamba, MLP or MoE
  bool image_experts = false;    ///< Sizes may be lists of two: for text tokens, and for image tokens
  Names modules{"mlp.experts"};  ///< Where checkpoints keep a layer's routed experts
  Names up_names{"0.up_proj", "0.w3", "up_proj", "gate_up_proj"};  ///< In those: the first expert's, or all stacked
  Names down_names{"0.down_proj", "0.w2", "down_proj"};
};

[[nodiscard]] const std::vector<Family>& families();
/// Null for an unknown type. "_text" at the end makes no difference.
[[nodiscard]] const Family* find_family(std::string_view model_type);

/// The keys that families use for a Spec field. Empty for a field that is not simply a key's value.
[[nodiscard]] Names keys_of(std::string_view field);

}  // namespace moejit::models
