#include <nlohmann/json.hpp>

#include "cli/commands.hpp"
#include "codegen/names.hpp"
#include "codegen/spec.hpp"

namespace moejit::cli {
namespace {

/// "0-2, 5".
std::string as_ranges(const std::vector<int>& indices) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < indices.size(); first = ++last) {
    while (last + 1 < indices.size() && indices[last + 1] == indices[last] + 1) ++last;
    ranges.push_back(first == last ? fmt::to_string(indices[first])
                                   : fmt::format("{}-{}", indices[first], indices[last]));
  }
  return fmt::to_string(fmt::join(ranges, ", "));
}

void complete_notes(models::Layer& layer) {
  if (layer.left_out) layer.notes.push_back(layer.left_out->note);
  if (const auto reason = models::why_refused(layer.spec)) {
    layer.notes.push_back(fmt::format("A plan for this layer is refused: {}.", *reason));
  }
}

/// Leaves out the fields that nothing has set.
void print_layer(const models::Layer& layer) {
  if (layer.indices.empty()) {
    fmt::print("\nMoE layer\n");
  } else {
    fmt::print("\nMoE layers {} ({} in all)\n", as_ranges(layer.indices), layer.indices.size());
  }
  const Json fields = to_json(layer.spec);
  for (const auto& [field, value] : fields.items()) {
    const bool is_set = layer.sources.contains(field);
    if (!is_set && (!value.is_string() || field.ends_with("layout") || field == "scale_dtype")) continue;
    fmt::print("  {:<20} {:<18} {}\n", field, value.is_string() ? value.get<std::string>() : value.dump(),
               is_set ? layer.sources.at(field) : "default");
  }
  for (const std::string& note : layer.notes) fmt::print("  {}\n", note);
}

}  // namespace

int describe(const DescribeOptions& options) {
  models::Model model = resolve(options.model).front();
  std::ranges::for_each(model.layers, complete_notes);
  if (!options.json) {
    fmt::print("{}{}\n", model.name, model.model_type.empty() ? "" : fmt::format(" ({})", model.model_type));
    std::ranges::for_each(model.layers, print_layer);
    return 0;
  }
  Json report{{"model", model.name}, {"model_type", model.model_type}};
  for (const models::Layer& layer : model.layers) {
    Json entry = to_json(layer.spec);
    entry.update({{"layer_indices", layer.indices}, {"sources", layer.sources}, {"notes", layer.notes}});
    report["layers"].push_back(entry);
  }
  print_json(report);
  return 0;
}

}  // namespace moejit::cli
