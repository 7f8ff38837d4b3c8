#include "models/quantization.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include <functional>
#include <map>
#include <regex>
#include <unordered_map>

#include "codegen/names.hpp"

namespace moejit::models {
namespace {

using enum WeightFormat;

constexpr std::string_view no_such_format =
    "moejit has no such weight format. To describe the dequantised model, remove the quantisation settings";

Format integer_format(const Node& bits, bool quantised_activations = false) {
  if (bits.integer() != 4 && bits.integer() != 8) bits.reject(no_such_format);
  if (bits.integer() == 4) return {int4, bits.key()};
  return {quantised_activations ? int8_w8a8 : int8, bits.key()};
}

Format modelopt_format(const Node& algorithm) {
  static const std::map<std::string, WeightFormat> formats{
      {"fp8", fp8_tensor},       {"fp8_per_channel_per_token", fp8_channel},
      {"fp8_pb_wo", fp8_block},  {"fp8_block_scales", fp8_block},
      {"w8a16", int8},           {"w8a8_sq_per_channel", int8_w8a8},
      {"w4a16_awq", int4},       {"w4a8_awq", int4},
      {"mxfp4", mxfp4},          {"w4a16_mxfp4", mxfp4},
      {"w4a8_mxfp4_fp8", mxfp4}, {"nvfp4", nvfp4},
      {"nvfp4_awq", nvfp4},      {"w4a16_nvfp4", nvfp4},
      {"w4a8_nvfp4_fp8", nvfp4}};
  if (!formats.contains(algorithm.word())) algorithm.reject(no_such_format);
  return {formats.at(algorithm.word()), algorithm.key()};
}

/// One of compressed-tensors' config_groups.
Format group_format(const Node& group) {
  const Node weights = group["weights"];
  if (!weights) return {native, weights.key()};
  const Node bits = weights["num_bits"];
  if (weights["type"].word() == "int") return integer_format(bits, static_cast<bool>(group["input_activations"]));
  const Node size = weights["group_size"];
  if (bits.integer() == 4) {
    if (size.integer() != 16 && size.integer() != 32) size.reject(no_such_format);
    return {size.integer() == 16 ? nvfp4 : mxfp4, weights.key()};
  }
  if (bits.integer() != 8) bits.reject(no_such_format);
  const Node strategy = weights["strategy"];
  if (!strategy || strategy.word() == "tensor") return {fp8_tensor, weights.key()};
  if (strategy.word() != "channel" && strategy.word() != "block") strategy.reject(no_such_format);
  return {strategy.word() == "block" ? fp8_block : fp8_channel, weights.key()};
}

Format fp8_format(const Node& settings) {
  const Node block = settings["weight_block_size"];
  if (!block) return {fp8_tensor, settings["quant_method"].key()};
  for (const Node& side : {block.at(0), block.at(1)}) {
    if (side.integer() != 128) side.reject(no_such_format);
  }
  return {fp8_block, block.key()};
}

/// The format of experts that no list names.
Format default_format(const Node& settings, const Node& expert_dtype) {
  const Node algorithm = settings["quant_algo"];
  if (algorithm && !settings["quantized_layers"]) return modelopt_format(algorithm);
  for (const auto& [name, group] : algorithm ? Node().members() : settings["config_groups"].members()) {
    if (!group["targets"]) return group_format(group);
    for (const Node& target : group["targets"].items()) {
      if (target.text() == "Linear") return group_format(group);
    }
  }
  if (expert_dtype && expert_dtype.word() == "fp4") return {mxfp4, expert_dtype.key()};
  if (expert_dtype && expert_dtype.word() != "fp8") expert_dtype.reject(no_such_format);
  if (!settings) return {};

  const Node method = settings["quant_method"];
  const std::string name = method ? method.word() : "";
  if (name == "fp8") return fp8_format(settings);
  if (algorithm || settings["config_groups"]) return {native, settings.key()};
  if (name == "fbgemm_fp8") return {fp8_channel, method.key()};
  if (name == "mxfp4") return {mxfp4, method.key()};
  if (name == "gptq" || name == "awq" || name == "auto-round")
    return integer_format(settings.first_of({"bits", "w_bit"}));
  method.reject(no_such_format);
}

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

Rules read_rules(const Node& settings) {
  Rules rules;
  const auto leave_alone = [&](std::string pattern, const Node& source, const Node& list) {
    rules.add(std::move(pattern), source, [key = list.key()] { return Format{native, key}; });
  };
  for (const std::string_view list : {"ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"}) {
    for (const Node& entry : settings[list].items()) leave_alone(entry.text(), entry, settings[list]);
  }
  // GPTQModel: "-:regex" leaves modules alone, and "+:regex" or "regex" changes their settings.
  for (const auto& [pattern, changes] : settings["dynamic"].members()) {
    const std::string regex = "re:" + pattern.substr(pattern.starts_with("-:") || pattern.starts_with("+:") ? 2 : 0);
    if (pattern.starts_with("-:")) {
      leave_alone(regex, changes, settings["dynamic"]);
    } else if (const Node bits = changes["bits"]) {
      rules.add(regex, changes, [bits] { return integer_format(bits); });
    }
  }
  for (const auto& [name, entry] : settings["quantized_layers"].members()) {
    rules.add(name, entry, [node = entry, key = settings["quantized_layers"].key()] {
      return Format{modelopt_format(node["quant_algo"]).weights, key};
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

/// The names that checkpoints give to one projection of a layer's first expert.
std::vector<std::string> spellings(const Family& family, int layer, const Names& projections) {
  std::vector<std::string> names;
  for (const std::string_view root :
       {"model.", "model.language_model.", "language_model.model.", "thinker.model.", "backbone.", ""}) {
    for (const std::string_view module : family.modules) {
      for (const std::string_view projection : projections) {
        names.push_back(fmt::format("{}layers.{}.{}.{}", root, layer, module, projection));
      }
    }
  }
  return names;
}

}  // namespace

std::vector<Format> read_formats(const Node& settings, const Node& expert_dtype, const Family& family,
                                 const std::vector<int>& layers) {
  const Rules rules = read_rules(settings);
  const std::function fallback = [&] { return default_format(settings, expert_dtype); };
  std::vector<Format> formats;
  for (const int layer : layers) {
    const Format up =
        rules.format_of(spellings(family, layer, {"0.up_proj", "0.w3", "up_proj", "gate_up_proj"}), fallback);
    const Format down = rules.format_of(spellings(family, layer, {"0.down_proj", "0.w2", "down_proj"}), fallback);
    if (up.weights != down.weights) {
      throw Failure(Fault::unsupported,
                    "{} makes layer {}'s up weights {} and {} its down weights {}; a layer has one format", up.source,
                    layer, codegen::name_of(up.weights), down.source, codegen::name_of(down.weights));
    }
    formats.push_back(down);
  }
  return formats;
}

}  // namespace moejit::models
