#include "models/config.hpp"

#include <algorithm>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "models/families.hpp"
#include "models/layer_kinds.hpp"
#include "models/quantization.hpp"

namespace moejit::models {
namespace {

/// The top of the file, then each object down to the language model's.
std::vector<Node> scopes_of(const Node& top) {
  std::vector<Node> scopes{top};
  for (const std::string_view name : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    if (Node inner = scopes.back()[name]) scopes.push_back(std::move(inner));
  }
  return scopes;
}

Node outermost(const std::vector<Node>& scopes, const Names& keys) {
  for (const Node& scope : scopes) {
    if (Node node = scope.first_of(keys)) return node;
  }
  return {};
}

/// The outermost model_type that is known, so that any wrapper of a known language model can be read.
Node find_model_type(const std::vector<Node>& scopes) {
  for (const Node& scope : scopes) {
    Node type = scope["model_type"];
    if (type && find_family(type.word()) != nullptr) return type;
  }
  Node type = scopes.front()["model_type"];
  if (!type && scopes.front()["quantization"]) {
    type.reject("this is an hf_quant_config.json. Put it beside the model's config.json, and name that");
  }
  if (type && !scopes.back().first_of(keys_of("experts"))) {
    type.reject(fmt::format("it is not a known MoE family, and without a key such as {} it seems to be a dense model",
                            scopes.back()["num_experts"].key()));
  }
  Names known;
  for (const Family& family : families())
    known.insert(known.end(), family.model_types.begin(), family.model_types.end());
  std::ranges::sort(known);
  type.reject(
      fmt::format("for a model that is none of these, give the layer's fields yourself: {}", fmt::join(known, ", ")));
}

std::string_view score_name(Router router) {
  if (router == Router::sqrtsoftplus) return "sqrtsoftplus";
  const bool sigmoid =
      router == Router::sigmoid_grouped || router == Router::sigmoid_bias || router == Router::sigmoid_on_input;
  return sigmoid ? "sigmoid" : "softmax";
}

/// Reads what all of a model's MoE layers have in common.
class CommonReader {
 public:
  /// `modality` is 0 for the experts of text tokens, and 1 for those of image tokens.
  CommonReader(const std::vector<Node>& scopes, const Node& type, int modality)
      : config_(scopes.back()), type_(type), family_(*find_family(type.word())), modality_(modality) {
    layer_.spec = family_.maths;
    read_sizes();
    read_dtype({scopes.rbegin(), scopes.rend()});
    read_configurable_fields();
    credit_model_type();
    read_router();
    read_activation();
    read_shared_expert();
  }

  [[nodiscard]] const Layer& layer() const { return layer_; }

 private:
  [[nodiscard]] Node for_modality(const Node& node, int modality) const {
    return family_.image_experts && node.is_list() ? node.at(modality) : node;
  }

  [[nodiscard]] std::string key_or_default(const Node& node) const {
    return node.is_absent() ? "default for " + type_.word() : node.key();
  }

  [[nodiscard]] Node width_key() const { return config_.first_of({"moe_intermediate_size", family_.width_key}); }

  int read_size(const std::string& field, const Node& key) {
    const Node node = for_modality(key, modality_);
    if (!node) node.reject(fmt::format("a {} config must give {} under this key or an alias", type_.word(), field));
    layer_.sources[field] = node.key();
    if (node.count_or(0, 1) > codegen::max_width) node.reject(fmt::format("it may be at most {}", codegen::max_width));
    return node.integer();
  }

  void read_sizes() {
    const Node enabled = config_["enable_moe_block"];
    if (enabled && !enabled.boolean()) enabled.reject("this is a dense model");
    const Node experts = config_.by_aliases(keys_of("experts"));
    if (for_modality(experts, modality_).count_or(0) == 0) experts.reject("without experts this is a dense model");
    Spec& spec = layer_.spec;
    spec.experts = read_size("experts", experts);
    spec.top_k = read_size("top_k", config_.by_aliases(keys_of("top_k")));
    spec.intermediate = read_size("intermediate", width_key() ? width_key() : config_[family_.width_key]);
    spec.hidden = read_size("hidden", latent_key() ? latent_key() : config_.first_of({"hidden_size", "d_model"}));
    if (latent_key())
      layer_.notes.emplace_back("The experts work in a latent width; the projections to and from it are the caller's.");
    if (modality_ == 1) layer_.notes.emplace_back("These are the experts for image tokens.");
  }

  [[nodiscard]] Node latent_key() const { return config_.first_of({"moe_latent_size", "routed_expert_hidden_size"}); }

  void read_dtype(const std::vector<Node>& innermost_first) {
    const Node dtype = outermost(innermost_first, {"dtype", "torch_dtype"});
    layer_.sources["dtype"] = dtype ? dtype.key() : "default";
    if (!dtype || dtype.word() == "bfloat16") return;
    if (dtype.word() == "float16") {
      layer_.spec.dtype = DType::fp16;
    } else if (dtype.word() == "float32") {
      layer_.notes.push_back(fmt::format("{} is float32; the layer takes its tensors cast to bf16.", dtype.key()));
    } else {
      dtype.reject("use bfloat16, float16 or float32");
    }
  }

  /// A key that is absent leaves the family's default. One that is null turns its step off.
  void read_configurable_fields() {
    codegen::for_each_field(layer_.spec, [&]<class T>(std::string_view field, T& value) {
      if (std::ranges::count(family_.configurable, field) == 0) return;
      const Node node = config_.by_aliases(keys_of(field));
      layer_.sources[std::string(field)] = key_or_default(node);
      if (node.is_absent()) return;
      if constexpr (std::is_same_v<T, bool>) {
        value = node && node.boolean();
      } else if constexpr (std::is_same_v<T, float>) {
        value = !node && field == "routed_scale" ? 1 : node.number();
      } else if constexpr (std::is_same_v<T, int>) {
        value = node.count_or(1, 1);
      }
    });
  }

  /// The model_type is the source of the arithmetic, and of each switch that is on, where no key is.
  void credit_model_type() {
    for (const char* field : {"router", "renormalize", "activation"}) layer_.sources.try_emplace(field, type_.key());
    codegen::for_each_field(layer_.spec, [&]<class T>(std::string_view field, const T& value) {
      if (std::is_same_v<T, bool> && value != T{}) layer_.sources.try_emplace(std::string(field), type_.key());
    });
  }

  void read_router() {
    Spec& spec = layer_.spec;
    const Node score = config_.first_of({"scoring_func", "moe_router_activation_func", "moe_router_activation"});
    if (score && score.word() != score_name(spec.router)) {
      score.reject(fmt::format("the router of {} scores by {}", type_.word(), score_name(spec.router)));
    }
    const Node renormalize = config_["norm_topk_prob"];
    if (renormalize && renormalize.boolean() != spec.renormalize) {
      layer_.notes.push_back(
          fmt::format("{} is ignored, as transformers ignores it for {}.", renormalize.key(), type_.word()));
    }
    const Node method = config_["topk_method"];
    if (spec.router != Router::softmax_group_max) {
      const std::string_view expected = codegen::uses_selection_bias(spec) ? "noaux_tc" : "greedy";
      if (method && method.word() != expected) method.reject(fmt::format("{} selects by {}", type_.word(), expected));
    } else if (!method || method.word() == "greedy") {
      spec.groups = spec.top_groups = 1;
      layer_.sources["groups"] = layer_.sources["top_groups"] = key_or_default(method ? method : Node());
    } else if (method.word() != "group_limited_greedy") {
      method.reject("use greedy or group_limited_greedy");
    }
  }

  void read_activation() {
    using enum Activation;
    using Choices = std::map<std::string, Activation>;
    Activation& activation = layer_.spec.activation;
    Node name = config_.first_of({"mlp_hidden_act", "hidden_activation", "hidden_act", "ffn_config.ffn_act_fn"});
    if (name.key().ends_with("ffn_act_fn") && !name.is_text()) name = name["name"];
    if (!name || activation == swiglu_oai) return;  // Those configs say "silu", and do not mean it

    Choices choices{{"silu", swiglu},
                    {"swish", swiglu},
                    {"gelu_pytorch_tanh", geglu_tanh},
                    {"gelu_new", geglu_tanh},
                    {"situ", situ}};
    if (activation == swiglu_clamp || activation == swiglu_step) {
      choices = {{"silu", activation}};
    } else if (!codegen::is_gated(layer_.spec)) {
      choices = {
          {"relu2", relu2}, {"gelu", gelu}, {"gelu_pytorch_tanh", gelu_tanh}, {"gelu_new", gelu_tanh}, {"silu", silu}};
    }
    if (!choices.contains(name.word())) {
      Names known;
      for (const auto& choice : choices) known.push_back(choice.first);
      name.reject(fmt::format("with {}, use one of {}", type_.word(), fmt::join(known, ", ")));
    }
    if (choices.at(name.word()) != activation) layer_.sources["activation"] = name.key();
    activation = choices.at(name.word());
    for (const auto& [key, fixed] : {std::pair{"activation_situ_beta", 4.0F}, {"activation_situ_linear_beta", 25.0F}}) {
      const Node beta = config_[key];
      if (activation == situ && beta && beta.number() != fixed)
        beta.reject(fmt::format("situ has it fixed at {}", fixed));
    }
  }

  void read_shared_expert() {
    const SharedExpert& shared = family_.shared;
    if (shared.keys.empty()) return;
    const Node node = config_.by_aliases(shared.keys);
    const std::int64_t unit = shared.counted ? for_modality(width_key(), 0).integer() : 1;
    const std::int64_t width = unit * node.count_or(node.is_absent() ? shared.fallback : 0);
    if (width > codegen::max_width)
      node.reject(fmt::format("a shared expert may be at most {} wide", codegen::max_width));
    layer_.spec.shared_intermediate = static_cast<int>(width);
    layer_.spec.shared_gate &= width > 0;
    layer_.sources["shared_intermediate"] = key_or_default(node);

    const Node bias = config_[layer_.spec.router == Router::softmax_bias ? "use_bias" : "mlp_bias"];
    if (latent_key()) leave_out_shared_expert(layer_, "it sees the full width, not the latent one");
    if (layer_.spec.router == Router::gemma4) leave_out_shared_expert(layer_, "it is a dense MLP with its own norms");
    if (bias && bias.boolean()) leave_out_shared_expert(layer_, bias.key() + " gives it biases");
  }

  Node config_;
  Node type_;
  const Family& family_;
  int modality_;
  Layer layer_;
};

/// Step's models clamp in some layers only, and their shared expert has limits of its own.
void read_layer_limit(const Node& config, int index, Layer& layer) {
  const auto limit_under = [&](const Node& limits) {
    return limits && limits.at(index) ? limits.at(index).number() : 0;
  };
  const float limit = limit_under(config["swiglu_limits"]);
  if (limit == 0) {
    layer.spec.activation = Activation::swiglu;
  } else {
    layer.spec.activation_limit = limit;
    layer.sources["activation"] = layer.sources["activation_limit"] = config["swiglu_limits"].key();
  }
  const Node shared_limits = config["swiglu_limits_shared"];
  if (limit_under(shared_limits) != limit)
    leave_out_shared_expert(layer, shared_limits.key() + " gives it another limit");
}

/// ModelOpt may put its settings one level down, in either file.
Node find_settings(const std::vector<Node>& scopes, const Node& side_file) {
  const auto unwrapped = [](const Node& node) { return node["quantization"] ? node["quantization"] : node; };
  if (unwrapped(side_file)["quant_algo"]) return unwrapped(side_file);
  const Node settings = outermost(scopes, {"quantization_config", "compression_config", "quantization"});
  return settings.members().empty() ? Node() : unwrapped(settings);
}

}  // namespace

Model read_config(const Node& top, const Node& side_file, Quantization quantization) {
  const std::vector<Node> scopes = scopes_of(top);
  const Node& config = scopes.back();
  const Node type = find_model_type(scopes);
  const Family& family = *find_family(type.word());
  std::vector<Layer> commons{CommonReader(scopes, type, 0).layer()};
  if (config["moe_intermediate_size"].is_list()) commons.push_back(CommonReader(scopes, type, 1).layer());

  const LayerKinds kinds = read_layer_kinds(config, family);
  std::vector<int> indices;
  for (int index = 0; index < std::ssize(kinds.kinds); ++index) {
    if (kinds.kinds[index] != LayerKind::dense) indices.push_back(index);
  }
  const Node settings = quantization == Quantization::read ? find_settings(scopes, side_file) : Node();
  const std::vector<LayerFormat> formats = read_formats(settings, outermost(scopes, {"expert_dtype"}), family, indices);

  std::vector<Layer> layers;
  for (const Layer& common : commons) {
    for (std::size_t i = 0; i < indices.size(); ++i) {
      Layer& layer = layers.emplace_back(common);
      if (kinds.numbered) layer.indices = {indices[i]};
      set_format(layer, formats[i].routed);
      if (!formats[i].shared_difference.empty()) leave_out_shared_expert(layer, formats[i].shared_difference);
      layer.spec.hash_routing = kinds.kinds[indices[i]] == LayerKind::hash_routed;
      if (layer.spec.hash_routing) layer.sources["hash_routing"] = kinds.hash_source;
      if (layer.spec.activation == Activation::swiglu_step) read_layer_limit(config, indices[i], layer);
      leave_out_refused_shared_expert(layer);
    }
  }
  return {.name = {}, .model_type = type.word(), .layers = distinct(std::move(layers))};
}

}  // namespace moejit::models
