#include "models/families.hpp"

#include <algorithm>
#include <map>

namespace moejit::models {
namespace {

constexpr std::string_view plain_width = "intermediate_size";

SharedExpert counted(int fallback) {
  return {{"n_shared_experts", "num_shared_experts", "moe_num_shared_experts"}, true, fallback};
}

SharedExpert sized(Names keys, int fallback) { return {std::move(keys), false, fallback}; }

/// DeepSeek-V3's layer, which many families took over with other defaults.
Family like_deepseek_v3(Names model_types, Spec maths, int dense_layers, SharedExpert shared = counted(1)) {
  maths.router = Router::sigmoid_grouped;
  Names configurable{"renormalize", "routed_scale", "groups", "top_groups"};
  if (maths.activation == Activation::swiglu_clamp) configurable.emplace_back("activation_limit");
  return {.model_types = std::move(model_types),
          .maths = maths,
          .configurable = configurable,
          .shared = std::move(shared),
          .dense_layers = dense_layers,
          .modules = {"mlp.experts", "block_sparse_moe.experts"}};
}

Family like_granite(Names model_types, SharedExpert shared) {
  return {.model_types = std::move(model_types),
          .maths = {.router = Router::topk_then_softmax},
          .width_key = plain_width,
          .shared = std::move(shared),
          .modules = {"block_sparse_moe", "block_sparse_moe.experts"},
          .up_names = {"input_linear", "0.up_proj", "gate_up_proj"},
          .down_names = {"output_linear", "0.down_proj", "down_proj"}};
}

std::vector<Family> make_families() {
  const Names mixtral_modules{"block_sparse_moe.experts", "mlp.experts"};
  const Names qwen_shared{"shared_expert_intermediate_size"};
  return {
      {.model_types = {"mixtral", "minimax"}, .maths = {}, .width_key = plain_width, .modules = mixtral_modules},
      {.model_types = {"dbrx"},
       .maths = {},
       .configurable = {"renormalize"},
       .width_key = "ffn_config.ffn_hidden_size",
       .modules = {"ffn.experts"}},
      {.model_types = {"olmoe", "flex_olmo"},
       .maths = {.renormalize = false},
       .configurable = {"renormalize"},
       .width_key = plain_width},

      {.model_types = {"qwen2_moe"},
       .maths = {.renormalize = false, .shared_gate = true},
       .configurable = {"renormalize"},
       .shared = sized(qwen_shared, 5632)},
      {.model_types = {"qwen3_moe"}, .maths = {.renormalize = false}, .configurable = {"renormalize"}},
      {.model_types = {"qwen3_vl_moe"}, .maths = {}},
      {.model_types = {"qwen3_omni_moe", "qwen3_omni_moe_thinker"}, .maths = {}, .configurable = {"renormalize"}},
      {.model_types = {"qwen3_next", "qwen4_exp"},
       .maths = {.shared_gate = true},
       .configurable = {"renormalize"},
       .shared = sized(qwen_shared, 512)},
      {.model_types = {"qwen3_5_moe"}, .maths = {.shared_gate = true}, .shared = sized(qwen_shared, 512)},

      {.model_types = {"deepseek_v2"},
       .maths = {.router = Router::softmax_group_max, .renormalize = false},
       .configurable = {"routed_scale", "groups", "top_groups"},
       .shared = counted(2)},
      like_deepseek_v3({"deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_k25"},
                       {.routed_scale = 2.5F, .groups = 8, .top_groups = 4}, 3),
      like_deepseek_v3({"kimi_linear"}, {.routed_scale = 2.446F}, 1),
      like_deepseek_v3({"kimi_k3"}, {.activation = Activation::situ}, 1, counted(2)),
      like_deepseek_v3({"glm4_moe", "glm4v_moe"}, {}, 1),
      like_deepseek_v3({"glm4_moe_lite"}, {.routed_scale = 1.8F}, 1),
      like_deepseek_v3({"glm_moe_dsa"}, {.routed_scale = 2.5F}, 3),
      like_deepseek_v3({"glm5_next"},
                       {.routed_scale = 2.5F, .activation = Activation::swiglu_clamp, .activation_limit = 10}, 3),
      like_deepseek_v3({"dots1"}, {.renormalize = false}, 0, counted(0)),
      like_deepseek_v3({"exaone_moe"}, {.routed_scale = 2.5F}, 1),
      like_deepseek_v3({"mimo_v2_flash"}, {}, 1, {}),
      like_deepseek_v3({"solar_open"}, {}, 0),
      {.model_types = {"deepseek_v4"},
       .maths = {.router = Router::sqrtsoftplus,
                 .routed_scale = 1.5F,
                 .activation = Activation::swiglu_clamp,
                 .activation_limit = 10},
       .configurable = {"routed_scale", "activation_limit"},
       .width_key = plain_width,
       .shared = counted(1),
       .hash_layers = 3,
       .modules = {"ffn.experts", "mlp.experts"}},
      {.model_types = {"nemotron_h"},
       .maths = {.router = Router::sigmoid_grouped, .activation = Activation::relu2},
       .configurable = {"renormalize", "routed_scale", "groups", "top_groups"},
       .shared = sized({"moe_shared_expert_intermediate_size"}, 7688),
       .mixer_layers = true,
       .modules = {"mixer.experts"}},

      {.model_types = {"minimax_m2"},
       .maths = {.router = Router::sigmoid_bias},
       .width_key = plain_width,
       .modules = mixtral_modules},
      {.model_types = {"minimax_m3", "minimax_m3_vl"},
       .maths = {.router = Router::sigmoid_bias, .routed_scale = 2, .activation = Activation::swiglu_oai},
       .configurable = {"routed_scale", "activation_limit", "activation_alpha"},
       .width_key = plain_width,
       .shared = sized({"shared_intermediate_size"}, 3072),
       .modules = mixtral_modules},
      {.model_types = {"step3p5", "step3p7"},
       .maths = {.router = Router::sigmoid_bias, .activation = Activation::swiglu_step},
       .configurable = {"routed_scale"},
       .shared = sized({"share_expert_dim", "share_expert_dims"}, 1280),
       .dense_layers = 3,
       .modules = {"moe", "mlp.experts"}},

      {.model_types = {"gpt_oss"},
       .maths = {.router = Router::topk_then_softmax,
                 .activation = Activation::swiglu_oai,
                 .interleaved = true,
                 .transposed = true,
                 .gate_up_bias = true,
                 .down_bias = true},
       .configurable = {"activation_limit"},
       .width_key = plain_width},
      like_granite({"granitemoe"}, {}),
      like_granite({"granitemoeshared", "granitemoe_swa"}, sized({"shared_intermediate_size"}, 0)),
      like_granite({"granitemoehybrid"}, sized({"shared_intermediate_size"}, 1024)),

      {.model_types = {"llama4"},
       .maths = {.router = Router::sigmoid_on_input, .renormalize = false, .transposed = true},
       .width_key = plain_width,
       .shared = sized({plain_width}, 0),
       .modules = {"feed_forward.experts"}},
      {.model_types = {"gemma4"},
       .maths = {.router = Router::gemma4, .activation = Activation::geglu_tanh},
       .shared = sized({plain_width}, 9216),
       .modules = {"experts", "moe"}},
      {.model_types = {"phimoe"},
       .maths = {.router = Router::sparsemixer, .renormalize = false},
       .configurable = {"jitter"},
       .width_key = plain_width,
       .modules = mixtral_modules},
      {.model_types = {"ernie4_5_moe", "ernie4_5_vl_moe", "ernie4_5_moe_vl"},
       .maths = {.router = Router::softmax_bias},
       .configurable = {"norm_floor"},
       .shared = counted(2),
       .dense_layers = 1,
       .image_experts = true},
  };
}

}  // namespace

const std::vector<Family>& families() {
  static const std::vector<Family> all = make_families();
  return all;
}

const Family* find_family(std::string_view model_type) {
  constexpr std::string_view suffix = "_text";
  if (model_type.ends_with(suffix)) model_type.remove_suffix(suffix.size());
  const auto found = std::ranges::find_if(
      families(), [&](const Family& family) { return std::ranges::count(family.model_types, model_type) > 0; });
  return found != families().end() ? &*found : nullptr;
}

Names keys_of(std::string_view field) {
  // top_k, index_topk and n_groups are missing on purpose: they belong to sampling, attention and Mamba.
  static const std::map<std::string_view, Names> keys{
      {"experts",
       {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "ffn_config.moe_num_experts"}},
      {"top_k",
       {"num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_top_k", "ffn_config.moe_top_k"}},
      {"renormalize", {"norm_topk_prob", "moe_renormalize", "ffn_config.moe_normalize_expert_weights"}},
      {"routed_scale", {"routed_scaling_factor", "moe_router_scaling_factor"}},
      {"groups", {"n_group", "num_expert_group"}},
      {"top_groups", {"topk_group"}},
      {"norm_floor", {"moe_norm_min"}},
      {"jitter", {"router_jitter_noise"}},
      {"activation_limit", {"swiglu_limit"}},
      {"activation_alpha", {"swiglu_alpha"}},
  };
  return keys.contains(field) ? keys.at(field) : Names{};
}

}  // namespace moejit::models
