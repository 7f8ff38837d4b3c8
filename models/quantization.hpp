// The format of each layer's experts.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "models/families.hpp"
#include "models/model.hpp"
#include "models/node.hpp"

namespace moejit::models {

/// The fields of a Spec that say how weights are stored.
struct Format {
  WeightFormat weights = WeightFormat::native;
  std::string source{};
  int group_size = Spec{}.group_size;
  bool zero_points = false;
  bool fp16_scales = false;  ///< Otherwise an integer format's scales have the model's dtype
  bool act_order = false;
  bool static_scales = false;
  bool weight_only = false;
  std::map<std::string, std::string> detail_sources{};  ///< For the fields after `source`
};

/// Replaces all that `layer` says of its format.
void set_format(Layer& layer, const Format& format);

struct LayerFormat {
  Format routed;
  std::string shared_difference;  ///< Why a shared expert is not stored as the routed ones are; empty if it is
};

/// One for each of `layers`. `settings` is a quantization_config or the side file's settings, and may be absent.
[[nodiscard]] std::vector<LayerFormat> read_formats(const Node& settings, const Node& expert_dtype,
                                                    const Family& family, const std::vector<int>& layers);

}  // namespace moejit::models
