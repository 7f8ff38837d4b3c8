#include "models/model.hpp"

#include <algorithm>
#include <cctype>

#include "codegen/error.hpp"
#include "codegen/spec.hpp"
#include "models/config.hpp"

namespace moejit::models {
namespace {

/// Older AutoGPTQ and AutoAWQ left config.json as it was, so such a checkpoint would pass for a 16-bit one.
void refuse_settings_kept_apart(const Model& model, const std::filesystem::path& folder) {
  if (std::ranges::any_of(model.layers, [](const Layer& layer) { return layer.spec.weights != WeightFormat::native; }))
    return;
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    std::error_code ignored;
    if (!exists(folder / name, ignored)) continue;
    throw Failure(Fault::unsupported,
                  "it has no quantization_config, but {} lies beside it; copy those settings in with their "
                  "quant_method, or give --weights",
                  name);
  }
}

}  // namespace

Model read_model(const std::filesystem::path& path, Quantization quantization) {
  std::error_code ignored;  // Opening the file gives the better message
  const std::filesystem::path file = is_directory(path, ignored) ? path / "config.json" : path;
  const std::filesystem::path side_file = file.parent_path() / "hf_quant_config.json";
  try {
    const Node top = Node::read(file);
    const Node side = exists(side_file, ignored) ? Node::read(side_file, "hf_quant_config.json: ") : Node();
    Model model = read_config(top, side, quantization);
    if (quantization == Quantization::read && !top["quantization_config"])
      refuse_settings_kept_apart(model, file.parent_path());
    model.name = path.string();
    return model;
  } catch (const Failure& failure) {
    throw Failure(failure.fault(), "{}: {}", file.string(), failure.what());
  }
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

void leave_out_shared_expert(Layer& layer, std::string_view reason) {
  if (layer.spec.shared_intermediate == 0) return;
  layer.left_out = {
      .gated = layer.spec.shared_gate,
      .note = fmt::format("The {}shared expert, {} wide, is left to the caller: {}.",
                          layer.spec.shared_gate ? "gated " : "", layer.spec.shared_intermediate, reason)};
  layer.spec.shared_intermediate = 0;
  layer.spec.shared_gate = false;
  layer.sources.erase("shared_intermediate");
  layer.sources.erase("shared_gate");
}

std::optional<std::string> why_refused(const Spec& spec) {
  try {
    codegen::check_buildable(spec, 1);
    return std::nullopt;
  } catch (const Failure& failure) {
    return failure.what();
  }
}

void leave_out_refused_shared_expert(Layer& layer) {
  const auto reason = why_refused(layer.spec);
  if (!reason) return;
  Layer without = layer;
  leave_out_shared_expert(without, *reason);
  if (!why_refused(without.spec)) layer = std::move(without);
}

std::vector<Layer> distinct(std::vector<Layer> layers) {
  std::vector<Layer> joined;
  for (Layer& layer : layers) {
    const auto same = std::ranges::find(joined, layer.spec, &Layer::spec);
    if (same == joined.end()) {
      joined.push_back(std::move(layer));
      continue;
    }
    std::vector<int> indices;
    std::ranges::set_union(same->indices, layer.indices, std::back_inserter(indices));
    same->indices = std::move(indices);
  }
  return joined;
}

}  // namespace moejit::models
