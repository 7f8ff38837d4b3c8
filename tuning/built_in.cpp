#include "tuning/built_in.hpp"

#include <nlohmann/json.hpp>
#include <sstream>

#include "tuning/record_file.hpp"

namespace moejit::tuning {

Spec speed_class(Spec spec) {
  constexpr Spec plain;
  spec.renormalize = plain.renormalize;
  spec.routed_scale = plain.routed_scale;
  spec.norm_floor = plain.norm_floor;
  spec.jitter = plain.jitter;
  spec.hash_routing = plain.hash_routing;
  spec.activation_limit = plain.activation_limit;
  spec.activation_alpha = plain.activation_alpha;
  spec.first_expert = plain.first_expert;
  return spec;
}

RecordTable::RecordTable(std::string_view lines) {
  std::istringstream text{std::string(lines)};
  for (std::string line; std::getline(text, line);) {
    const Json json = Json::parse(line);
    const std::optional<Spec> spec = spec_from(json.at("spec"));
    if (!spec) continue;
    Layer& layer = layers_.emplace_back(
        Layer{speed_class(*spec), json.at("target"), json.at("hardware"), json.at("max_tokens"), {}});
    for (const Json& range : json.at("ranges")) layer.ranges[range.at("tokens")] = range.dump();
  }
}

std::optional<Record> RecordTable::find(const Spec& spec, const codegen::Target& target, const std::string& hardware,
                                        int tokens) const {
  const auto layer = std::ranges::find_if(layers_, [&](const Layer& one) {
    return one.spec == speed_class(spec) && one.hardware == hardware && one.target == describe(target);
  });
  if (layer == layers_.end()) return std::nullopt;
  const Record untuned = default_record(spec, target, tokens);
  const auto range = layer->ranges.find(std::min(tokens, layer->max_tokens));
  if (range == layer->ranges.end()) return untuned;
  try {
    return extended(record_from(Json::parse(range->second), spec, target), spec, target, tokens);
  } catch (const Failure&) {
    return untuned;
  }
}

std::set<std::string> RecordTable::hardware_keys(const Spec& spec, const codegen::Target& target) const {
  std::set<std::string> keys;
  for (const Layer& layer : layers_) {
    if (layer.spec == speed_class(spec) && layer.target == describe(target)) keys.insert(layer.hardware);
  }
  return keys;
}

const RecordTable& built_in_records() {
  static const RecordTable table(built_in_text());
  return table;
}

}  // namespace moejit::tuning
