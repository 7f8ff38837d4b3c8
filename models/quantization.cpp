#include "models/quantization.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <functional>
#include <map>
#include <regex>
#include <unordered_map>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "models/schemes.hpp"

namespace moejit::models {
namespace {

/// Module names and patterns, each with a format. The first that was added wins.
class Rules {
 public:
  /// `format` is called only if the rule decides for some experts: other modules may have formats that we lack.
  void add(std::string pattern, const Node& source, std::function<Format()> format) {
    const std::size_t rule = formats_.size();
    formats_.push_back(std::move(format));
    const bool is_regex = pattern.starts_with("re:");
    if (!is_regex && pattern.find('*') == std::string::npos) {
      if (pattern.ends_with('.')) pattern.pop_back();
      names_.emplace(std::move(pattern), rule);
      return;
    }
    if (std::ssize(patterns_) == max_patterns || std::ssize(pattern) > max_pattern_length) {
      source.reject(fmt::format("a config may have {} patterns of up to {} characters; list plain module names instead",
                                max_patterns, max_pattern_length));
    }
    patterns_.emplace_back(rule, is_regex ? regex_matcher(pattern.substr(3), source) : wildcard_matcher(pattern));
  }

  /// `names` are the spellings of one module.
  [[nodiscard]] Format format_of(const std::vector<std::string>& names, const std::function<Format()>& fallback) const {
    std::size_t best = formats_.size();
    for (const std::string& name : names) {
      best = std::min(best, first_named(name));
      for (const auto& [rule, matches] : patterns_) {
        if (rule < best && matches(name)) best = rule;
      }
    }
    return best < formats_.size() ? formats_[best]() : fallback();
  }

 private:
  using Matcher = std::function<bool(const std::string&)>;

  /// Anchored at the start, like Python's re.match.
  static Matcher regex_matcher(const std::string& pattern, const Node& source) {
    auto syntax = std::regex::ECMAScript | std::regex::nosubs;
#ifdef __GLIBCXX__
    syntax |= std::regex_constants::__polynomial;  // No pattern can take exponential time
#endif
    try {
      return [regex = std::regex(pattern, syntax)](const std::string& name) {
        return std::regex_search(name, regex, std::regex_constants::match_continuous);
      };
    } catch (const std::regex_error& error) {
      source.reject(fmt::format("the regular expression cannot be used: {}", error.what()));
    }
  }

  /// A pattern that matches a module also covers those inside it.
  static Matcher wildcard_matcher(const std::string& pattern) {
    return [pattern, inside = pattern + ".*"](const std::string& name) {
      return fnmatch(pattern.c_str(), name.c_str(), 0) == 0 || fnmatch(inside.c_str(), name.c_str(), 0) == 0;
    };
  }

  /// A plain name matches any run of whole parts, so "mlp.gate" does not match "mlp.gate_proj".
  [[nodiscard]] std::size_t first_named(const std::string& name) const {
    std::vector<std::size_t> starts{0};
    std::size_t best = formats_.size();
    for (std::size_t end = 0; end <= name.size(); ++end) {
      if (end < name.size() && name[end] != '.') continue;
      for (const std::size_t start : starts) {
        const auto found = names_.find(name.substr(start, end - start));
        if (found != names_.end()) best = std::min(best, found->second);
      }
      starts.push_back(end + 1);
    }
    return best;
  }

  std::vector<std::function<Format()>> formats_;
  std::unordered_map<std::string, std::size_t> names_;
  std::vector<std::pair<std::size_t, Matcher>> patterns_;
};

/// AutoRound's keys are module names, which come first, or regular expressions that may match anywhere.
void add_extra_config(Rules& rules, const Node& settings) {
  const auto entries = settings["extra_config"].members();
  for (const bool regexes : {false, true}) {
    for (const auto& [name, changes] : entries) {
      if (regexes != (name.find_first_of("*+?^$()[]{}|\\") != std::string::npos)) continue;
      rules.add(regexes ? fmt::format("re:.*(?:{})", name) : name, changes,
                [settings, node = changes] { return gptq_format(settings, node); });
    }
  }
}

Rules read_rules(const Node& settings) {
  if (const Node transforms = settings["transform_config"]; !transforms.members().empty()) {
    transforms.reject("moejit does not rotate activations; use a checkpoint without transforms");
  }
  Rules rules;
  const auto leave_alone = [&](std::string pattern, const Node& source, const Node& list) {
    rules.add(std::move(pattern), source, [key = list.key()] { return Format{WeightFormat::native, key}; });
  };
  for (const std::string_view list : {"ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"}) {
    for (const Node& entry : settings[list].items()) leave_alone(entry.text(), entry, settings[list]);
  }
  // GPTQModel: "-:regex" leaves modules alone, and "+:regex" or "regex" changes their settings.
  for (const auto& [pattern, changes] : settings["dynamic"].members()) {
    const std::string regex = "re:" + pattern.substr(pattern.starts_with("-:") || pattern.starts_with("+:") ? 2 : 0);
    if (pattern.starts_with("-:")) {
      leave_alone(regex, changes, settings["dynamic"]);
    } else if (changes.first_of({"bits", "group_size", "sym", "desc_act"})) {
      rules.add(regex, changes, [settings, node = changes] { return gptq_format(settings, node); });
    }
  }
  add_extra_config(rules, settings);
  for (const Node& step : settings["modules_in_block_to_quantize"].items()) {
    for (const Node& name : step.items()) {
      rules.add(name.text(), name, [settings] { return gptq_format(settings, Node()); });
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
      rules.add(target.text(), target, [node = group] { return group_format(node); });
    }
  }
  return rules;
}

/// The names that checkpoints give to one projection of a layer's modules.
std::vector<std::string> spellings(const std::vector<std::string>& modules, int layer, const Names& projections) {
  std::vector<std::string> names;
  for (const std::string_view root :
       {"model.", "model.language_model.", "language_model.model.", "thinker.model.", "backbone.", ""}) {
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

std::string shared_difference(const Rules& rules, const Node& settings, const Family& family, int layer,
                              const Format& routed) {
  if (family.shared.keys.empty()) return "";
  for (const Names& projections : {Names{"up_proj", "w3", "input_linear"}, Names{"down_proj", "w2", "output_linear"}}) {
    try {
      // expert_dtype speaks only of the routed experts.
      const Format shared = rules.format_of(spellings(shared_modules(family), layer, projections),
                                            [&] { return default_format(settings, Node()); });
      if (description(shared) == description(routed)) continue;
      return fmt::format("it is {}, and the routed experts are {}", description(shared), description(routed));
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
  const Rules rules = read_rules(settings);
  const std::function fallback = [&] { return default_format(settings, expert_dtype); };
  const std::vector<std::string> modules(family.modules.begin(), family.modules.end());
  std::vector<LayerFormat> formats;
  for (const int layer : layers) {
    const Format up =
        rules.format_of(spellings(modules, layer, {"0.up_proj", "0.w3", "up_proj", "gate_up_proj"}), fallback);
    const Format down = rules.format_of(spellings(modules, layer, {"0.down_proj", "0.w2", "down_proj"}), fallback);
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
