// config.json to Specs.
#pragma once

#include "models/model.hpp"
#include "models/node.hpp"

namespace moejit::models {

/// `side_file` is the model's hf_quant_config.json, and may be absent. The Model has no name yet.
[[nodiscard]] Model read_config(const Node& top, const Node& side_file, Quantization quantization = Quantization::read);

}  // namespace moejit::models
