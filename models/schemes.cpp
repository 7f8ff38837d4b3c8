#include "models/schemes.hpp"

#include <algorithm>
#include <optional>

#include "codegen/spec.hpp"

namespace moejit::models {
namespace {

using enum WeightFormat;

constexpr std::string_view no_such_format =
    "moejit has no such weight format. For the dequantised model, give --weights bf16";

bool is_on(const Node& flag, bool fallback) { return flag ? flag.boolean() : fallback; }

template <class T>
void set_detail(Format& format, T Format::*member, const char* field, T value, const Node& source) {
  format.*member = value;
  format.detail_sources[field] = source ? source.key() : "default";
}

void set_group_size(Format& format, const Node& size, int fallback) {
  const int value = size ? size.integer() : fallback;
  if (value != -1 && value != 32 && value != 64 && value != 128) size.reject(no_such_format);
  set_detail(format, &Format::group_size, "group_size", std::max(value, 0), size);
}

void set_zero_points(Format& format, bool value, const Node& source) {
  set_detail(format, &Format::zero_points, "zero_points", value, source);
}

/// An order of the columns changes nothing where a row has one scale.
void set_act_order(Format& format, bool value, const Node& source) {
  set_detail(format, &Format::act_order, "act_order", value && format.group_size > 0, source);
}

void set_static_scales(Format& format, bool value, const Node& source) {
  set_detail(format, &Format::static_scales, "static_scales", value, source);
}

void set_weight_only(Format& format, const Node& source) {
  format.weight_only = true;
  format.detail_sources["weight_only"] = source.key();
}

Format integer_format(const Node& bits) {
  if (bits.integer() != 4 && bits.integer() != 8) bits.reject(no_such_format);
  return {bits.integer() == 4 ? int4 : int8, bits.key()};
}

/// An absent key passes.
void require_one_of(const Node& name, const Names& known, std::string_view reason = no_such_format) {
  if (name && std::ranges::count(known, name.word()) == 0) name.reject(reason);
}

void require_square_blocks(const Node& block) {
  if (!block || block.is_text()) return require_one_of(block, {"128x128"});
  for (const Node& side : {block.at(0), block.at(1)}) {
    if (side.integer() != 128) side.reject(no_such_format);
  }
}

Format fp8_format(const Node& settings) {
  const Node block = settings["weight_block_size"];
  require_square_blocks(block);
  require_one_of(settings["fmt"], {"e4m3"});
  Format format = block ? Format{fp8_block, block.key()} : Format{fp8_tensor, settings["quant_method"].key()};
  const Node scheme = settings["activation_scheme"];
  set_static_scales(format, scheme && scheme.word() == "static", scheme);
  return format;
}

Format integer_group_format(const Node& weights, bool quantized_activations) {
  Format format = integer_format(weights["num_bits"]);
  const Node symmetric = weights["symmetric"];
  const Node size = weights["group_size"];
  require_one_of(weights["strategy"], {"tensor", "channel", "group"});
  if (format.weights == int8 && quantized_activations) {
    if (!is_on(symmetric, true)) symmetric.reject(no_such_format);
    if (size && size.integer() != -1) size.reject(no_such_format);
    return {int8_w8a8, format.source};
  }
  set_group_size(format, size, -1);
  if (!size && weights["strategy"]) format.detail_sources["group_size"] = weights["strategy"].key();
  set_zero_points(format, !is_on(symmetric, true), symmetric);
  // With "weight", or its alias "static", the order was used only while quantising.
  const Node order = weights["actorder"];
  set_act_order(format, order.is_text() ? order.word() == "group" || order.word() == "dynamic" : is_on(order, false),
                order);
  return format;
}

Format float_group_format(const Node& weights) {
  const Node bits = weights["num_bits"];
  const Node size = weights["group_size"];
  if (bits.integer() == 4) {
    if (size.integer() != 16 && size.integer() != 32) size.reject(no_such_format);
    return {size.integer() == 16 ? nvfp4 : mxfp4, weights.key()};
  }
  if (bits.integer() != 8) bits.reject(no_such_format);
  const Node strategy = weights["strategy"];
  if (!strategy || strategy.word() == "tensor") return {fp8_tensor, weights.key()};
  if (strategy.word() == "channel") return {fp8_channel, weights.key()};
  require_one_of(strategy, {"block"});
  require_square_blocks(weights["block_structure"]);
  return {fp8_block, weights.key()};
}

/// The format that ModelOpt or compressed-tensors gives to every linear layer, if there is one.
std::optional<Format> blanket_format(const Node& settings) {
  if (settings["quant_algo"]) {
    return settings["quantized_layers"] ? std::nullopt : std::optional(modelopt_format(settings));
  }
  for (const auto& [name, group] : settings["config_groups"].members()) {
    if (!group["targets"]) return config_group_format(group);
    for (const Node& target : group["targets"].items()) {
      if (target.text() == "Linear") return config_group_format(group);
    }
  }
  return std::nullopt;
}

/// A target may be a class: vLLM's for all routed experts, or one of transformers'. It wins over "Linear".
std::optional<Format> experts_class_format(const Node& settings) {
  if (settings["quant_algo"]) return std::nullopt;
  for (const auto& [name, group] : settings["config_groups"].members()) {
    for (const Node& target : group["targets"].items()) {
      const std::string text = target.text();
      const bool is_class = text.find_first_of(".:") == std::string::npos && text.find("Shared") == std::string::npos;
      if (is_class && (text == "FusedMoE" || text.ends_with("Experts"))) return config_group_format(group);
    }
  }
  return std::nullopt;
}

}  // namespace

Format gptq_format(const Node& settings, const Node& changes) {
  const auto setting = [&](const Names& keys) {
    return changes.first_of(keys) ? changes.first_of(keys) : settings.first_of(keys);
  };
  const Node method = settings["quant_method"];
  const Node bits = setting({"bits", "w_bit"});
  if (bits.integer() == 16) return {native, bits.key()};
  if (const Node type = setting({"data_type"}); type && type.word() != "int") {
    if ((type.word() != "mx_fp" && type.word() != "mx_fp4") || bits.integer() != 4) type.reject(no_such_format);
    if (const Node size = setting({"group_size"}); size && size.integer() != 32) size.reject(no_such_format);
    return {mxfp4, type.key()};
  }
  Format format = integer_format(bits);
  set_group_size(format, setting({"group_size", "q_group_size"}), 128);
  set_detail(format, &Format::fp16_scales, "scale_dtype", true, method);
  if (method && method.word() == "awq") {
    require_one_of(settings.first_of({"version", "checkpoint_format", "format"}), {"gemm"},
                   "only AWQ's gemm packing can be imported");
    set_zero_points(format, is_on(setting({"zero_point"}), true), setting({"zero_point"}));
  } else {
    constexpr std::string_view other_packing = "only the gptq and gptq_v2 packings can be imported";
    const bool is_gptq = method && method.word() == "gptq";
    require_one_of(is_gptq ? settings.first_of({"checkpoint_format", "format"}) : settings["checkpoint_format"],
                   {"gptq", "gptq_v2"}, other_packing);
    if (const Node marlin = settings["is_marlin_format"]; is_on(marlin, false)) marlin.reject(other_packing);
    set_zero_points(format, !is_on(setting({"sym"}), true), setting({"sym"}));
    set_act_order(format, is_on(setting({"desc_act"}), false), setting({"desc_act"}));
  }
  return format;
}

Format modelopt_format(const Node& settings) {
  static const std::map<std::string, WeightFormat> formats{
      {"fp8", fp8_tensor},       {"fp8_per_channel_per_token", fp8_channel},
      {"fp8_pb_wo", fp8_block},  {"fp8_block_scales", fp8_block},
      {"w8a16", int8_w8a8},      {"w8a8_sq_per_channel", int8_w8a8},
      {"mxfp4", mxfp4},          {"w4a16_mxfp4", mxfp4},
      {"w4a8_mxfp4_fp8", mxfp4}, {"nvfp4", nvfp4},
      {"nvfp4_awq", nvfp4},      {"w4a16_nvfp4", nvfp4}};
  const Node algorithm = settings["quant_algo"];
  if (!formats.contains(algorithm.word())) algorithm.reject(no_such_format);
  if (const Node scale = settings["pre_quant_scale"]; is_on(scale, false)) {
    scale.reject("moejit does not scale the experts' input columns; use a checkpoint that was made without AWQ");
  }
  Format format{formats.at(algorithm.word()), algorithm.key()};
  if (algorithm.word() == "fp8_pb_wo" || algorithm.word() == "w8a16") {
    set_weight_only(format, algorithm);
  } else if (format.weights == fp8_tensor || format.weights == int8_w8a8) {
    set_static_scales(format, true, algorithm);
  } else if (const Node size = settings["group_size"]; size && (format.weights == nvfp4 || format.weights == mxfp4)) {
    if (size.integer() != (format.weights == nvfp4 ? 16 : 32)) size.reject(no_such_format);
  }
  return format;
}

Format config_group_format(const Node& group) {
  const Node weights = group["weights"];
  const Node inputs = group["input_activations"];
  if (!weights) return {native, weights.key()};
  Format format = weights["type"].word() == "int" ? integer_group_format(weights, static_cast<bool>(inputs))
                                                  : float_group_format(weights);
  if (!codegen::is_bytewise({.weights = format.weights})) return format;
  if (!inputs) {
    set_weight_only(format, inputs);
  } else {
    // A static scale that comes with a zero point does not give the range, so such activations are scaled dynamically.
    const Node dynamic = inputs["dynamic"];
    set_static_scales(format, !dynamic.is_text() && !is_on(dynamic, false) && is_on(inputs["symmetric"], true),
                      dynamic ? dynamic : inputs);
  }
  return format;
}

Format default_format(const Node& settings) {
  if (!settings) return {};
  if (const std::optional<Format> format = blanket_format(settings)) return *format;
  const Node method = settings["quant_method"];
  const std::string name = method ? method.word() : "";
  if (name == "fp8") return fp8_format(settings);
  if (settings["quant_algo"] || settings["config_groups"] || name == "compressed-tensors")
    return {native, settings.key()};
  if (name == "fbgemm_fp8") return {fp8_channel, method.key()};
  if (name == "mxfp4") return {mxfp4, method.key()};
  if (const Node only = settings["modules_in_block_to_quantize"]; !only.items().empty()) return {native, only.key()};
  if (name == "gptq" || name == "awq" || name.ends_with("auto-round")) return gptq_format(settings, Node());
  method.reject(no_such_format);
}

Format default_routed_format(const Node& settings, const Node& expert_dtype) {
  if (const auto format = experts_class_format(settings)) return *format;
  Node type = settings.first_of({"moe_quant_algo", "store_dtype", "expert_dtype"});
  // The config keeps its expert_dtype when the model is dequantised, or quantised again.
  if (!type && settings && !blanket_format(settings)) type = expert_dtype;
  if (!type || type.word() == "fp8") return default_format(settings);
  if (type.word() == "nvfp4") return {nvfp4, type.key()};
  if (type.word() != "fp4" && type.word() != "mxfp4") type.reject(no_such_format);
  return {mxfp4, type.key()};
}

}  // namespace moejit::models
