#include "models/quantization.hpp"

#include <fmt/format.h>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "models/module_rules.hpp"
#include "models/schemes.hpp"

namespace moejit::models {
namespace {

using Anchor = ModuleRules::Anchor;
using Reach = ModuleRules::Reach;

ModuleRules::LazyFormat left_alone(const Node& list) {
  return [key = list.key()] { return Format{WeightFormat::native, key}; };
}

ModuleRules::LazyFormat gptq_with(const Node& settings, const Node& changes) {
  return [=] { return gptq_format(settings, changes); };
}

void add_exclusions(ModuleRules& rules, const Node& settings) {
  // compressed-tensors reads whole names, and some of its versions list an expert whose projections are quantised.
  const bool whole_names = settings["config_groups"] && !settings["quant_algo"];
  for (const std::string_view key : {"ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"}) {
    const Node list = settings[key];
    const Reach reach = whole_names && key == "ignore" ? Reach::itself : Reach::inner_modules;
    for (const Node& entry : list.items()) rules.add(entry.text(), entry, left_alone(list), reach);
  }
}

/// In GPTQModel "-:regex" leaves modules alone, and wins over "+:regex" or "regex", which change their settings.
void add_dynamic(ModuleRules& rules, const Node& settings) {
  const Node dynamic = settings["dynamic"];
  for (const auto& [pattern, entry] : dynamic.members()) {
    if (pattern.starts_with("-:")) rules.add_regex(pattern.substr(2), Anchor::start, entry, left_alone(dynamic));
  }
  for (const auto& [pattern, changes] : dynamic.members()) {
    if (pattern.starts_with("-:") || !changes.first_of({"bits", "group_size", "sym", "desc_act"})) continue;
    rules.add_regex(pattern.substr(pattern.starts_with("+:") ? 2 : 0), Anchor::start, changes,
                    gptq_with(settings, changes));
  }
}

/// AutoRound's keys are module names, which come first, or regular expressions that may match anywhere.
void add_extra_config(ModuleRules& rules, const Node& settings) {
  const auto is_regex = [](const std::string& key) { return key.find_first_of("*+?^$()[]{}|\\") != std::string::npos; };
  const auto entries = settings["extra_config"].members();
  for (const auto& [key, changes] : entries) {
    if (!is_regex(key)) rules.add(key, changes, gptq_with(settings, changes));
  }
  for (const auto& [key, changes] : entries) {
    if (is_regex(key)) rules.add_regex(key, Anchor::none, changes, gptq_with(settings, changes));
  }
}

ModuleRules read_rules(const Node& settings) {
  if (const Node transforms = settings["transform_config"]; !transforms.members().empty()) {
    transforms.reject("moejit does not rotate activations; use a checkpoint without transforms");
  }
  if (const Node packing = settings["format"]; packing.is_text() && packing.word() == "marlin-24") {
    packing.reject("moejit has no sparse weights; use a dense checkpoint");
  }
  ModuleRules rules;
  add_exclusions(rules, settings);
  add_dynamic(rules, settings);
  add_extra_config(rules, settings);
  for (const Node& step : settings["modules_in_block_to_quantize"].items()) {
    for (const Node& name : step.is_list() ? step.items() : std::vector{step}) {
      rules.add(name.text(), name, gptq_with(settings, Node()));
    }
  }
  for (const auto& [name, entry] : settings["quantized_layers"].members()) {
    rules.add(name, entry, [node = entry, key = settings["quantized_layers"].key()] {
      Format format = modelopt_format(node);
      format.source = key;
      return format;
    });
  }
  if (settings["quant_algo"]) return rules;  // ModelOpt's config_groups only repeat the above, less exactly
  for (const auto& [name, group] : settings["config_groups"].members()) {
    for (const Node& target : group["targets"].items()) {
      rules.add(target.text(), target, [node = group] { return config_group_format(node); });
    }
  }
  return rules;
}

/// The names that checkpoints give to one projection of a layer's modules.
std::vector<std::string> spellings(const std::vector<std::string>& modules, int layer, const Names& projections) {
  std::vector<std::string> names;
  for (const std::string_view root : {"model.", "model.language_model.", "language_model.model.", "language_model.",
                                      "language_model.backbone.", "thinker.model.", "backbone.", ""}) {
    for (const std::string& module : modules) {
      for (const std::string_view projection : projections) {
        names.push_back(fmt::format("{}layers.{}.{}.{}", root, layer, module, projection));
      }
    }
  }
  return names;
}

/// Most families keep the shared expert beside the routed ones; Granite and Step keep it at the top of the layer.
std::vector<std::string> shared_modules(const Family& family) {
  std::vector<std::string> modules{"shared_mlp", "share_expert"};
  for (std::string_view module : family.modules) {
    if (!module.ends_with(".experts")) continue;
    module.remove_suffix(std::string_view("experts").size());
    for (const char* name : {"shared_experts", "shared_expert"}) modules.push_back(fmt::format("{}{}", module, name));
  }
  return modules;
}

/// Equal for formats that one Spec can hold.
std::string description(const Format& format) {
  std::string text(format.weights == WeightFormat::native ? "16-bit" : codegen::name_of(format.weights));
  if (codegen::packing_of({.weights = format.weights}).is_integer()) {
    text += format.group_size > 0 ? fmt::format(" in groups of {}", format.group_size) : " by whole rows";
  }
  return fmt::format("{}{}{}{}{}", text, format.zero_points ? " with zero points" : "",
                     format.act_order ? " in act order" : "", format.static_scales ? " with static scales" : "",
                     format.weight_only ? " for 16-bit activations" : "");
}

std::string shared_difference(const ModuleRules& rules, const Node& settings, const Family& family, int layer,
                              const Format& routed) {
  if (family.shared.keys.empty()) return "";
  for (const Names& projections : {Names{"up_proj", "w3", "input_linear"}, Names{"down_proj", "w2", "output_linear"}}) {
    try {
      const Format shared = rules.format_of(spellings(shared_modules(family), layer, projections),
                                            [&] { return default_format(settings); });
      if (description(shared) == description(routed)) continue;
      return fmt::format("in the checkpoint it is {}, and the routed experts are {}", description(shared),
                         description(routed));
    } catch (const Failure& failure) {
      return fmt::format("its format is not known ({})", failure.what());
    }
  }
  return "";
}

}  // namespace

void set_format(Layer& layer, const Format& format) {
  Spec& spec = layer.spec;
  spec.weights = format.weights;
  spec.group_size = format.group_size;
  spec.zero_points = format.zero_points;
  spec.act_order = format.act_order;
  spec.static_scales = format.static_scales;
  spec.weight_only = format.weight_only;
  for (const char* field : {"group_size", "zero_points", "scale_dtype", "act_order", "static_scales", "weight_only"})
    layer.sources.erase(field);
  layer.sources["weights"] = format.source.empty() ? layer.sources["dtype"] : format.source;
  layer.sources.insert(format.detail_sources.begin(), format.detail_sources.end());
  spec.scale_dtype = Spec{}.scale_dtype;
  if (codegen::packing_of(spec).is_integer()) {
    spec.scale_dtype = format.fp16_scales ? DType::fp16 : spec.dtype;
    if (layer.sources.contains("dtype")) layer.sources.try_emplace("scale_dtype", layer.sources["dtype"]);
  }
  if (spec.transposed && spec.weights != WeightFormat::native) {
    spec.transposed = false;
    layer.sources["transposed"] = layer.sources["weights"];
  }
}

std::vector<LayerFormat> read_formats(const Node& settings, const Node& expert_dtype, const Family& family,
                                      const std::vector<int>& layers) {
  const ModuleRules rules = read_rules(settings);
  const std::function fallback = [&] { return default_routed_format(settings, expert_dtype); };
  const std::vector<std::string> modules(family.modules.begin(), family.modules.end());
  std::vector<LayerFormat> formats;
  for (const int layer : layers) {
    const Format up = rules.format_of(spellings(modules, layer, family.up_names), fallback);
    const Format down = rules.format_of(spellings(modules, layer, family.down_names), fallback);
    if (description(up) != description(down)) {
      throw Failure(Fault::unsupported,
                    "{} makes layer {}'s up weights {} and {} its down weights {}; a layer has one format", up.source,
                    layer, description(up), down.source, description(down));
    }
    formats.push_back({down, shared_difference(rules, settings, family, layer, down)});
  }
  return formats;
}

}  // namespace moejit::models
