// The well-known models. A preset is a short config, so its arithmetic comes from its family like any other's.
#include "codegen/names.hpp"
#include "models/config.hpp"

namespace moejit::models {
namespace {

struct Preset {
  std::string_view name;
  std::string_view model_type;
  int layers;  ///< 0 if not known
  int experts;
  int top_k;
  int hidden;
  int intermediate;
  std::vector<std::string_view> more_keys{};  ///< Those that differ from the family's defaults
};

std::vector<Preset> presets() {
  constexpr std::string_view normalised = R"("norm_topk_prob": true)";
  constexpr std::string_view fp8 = R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})";
  constexpr std::string_view int4 = R"("quantization_config": {"config_groups": {"group_0": {
      "targets": ["Linear"], "weights": {"type": "int", "num_bits": 4, "group_size": 32}}},
      "ignore": ["re:.*shared_experts.*"]})";
  constexpr std::string_view mxfp4 = R"("quantization_config": {"quant_method": "mxfp4"})";
  constexpr std::string_view fp4_experts = R"("expert_dtype": "fp4")";
  constexpr std::string_view kimi_k2 =
      R"("n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827, "first_k_dense_replace": 1)";
  constexpr std::string_view scale_2_5 = R"("routed_scaling_factor": 2.5)";
  constexpr std::string_view three_dense = R"("first_k_dense_replace": 3)";
  return {
      {"mixtral-8x7b", "mixtral", 32, 8, 2, 4096, 14336},
      {"mixtral-8x22b", "mixtral", 56, 8, 2, 6144, 16384},
      {"qwen1.5-a2.7b", "qwen2_moe", 24, 60, 4, 2048, 1408},
      {"qwen2-57b", "qwen2_moe", 28, 64, 8, 3584, 2560, {R"("shared_expert_intermediate_size": 20480)"}},
      {"qwen3-30b", "qwen3_moe", 48, 128, 8, 2048, 768, {normalised}},
      {"qwen3-235b", "qwen3_moe", 94, 128, 8, 4096, 1536, {normalised}},
      {"qwen3-coder-480b", "qwen3_moe", 62, 160, 8, 6144, 2560, {normalised}},
      {"qwen3-next-80b", "qwen3_next", 48, 512, 10, 2048, 512},
      {"qwen3.5-35b", "qwen3_5_moe", 40, 256, 8, 2048, 512},
      {"qwen3.5-122b", "qwen3_5_moe", 48, 256, 8, 3072, 1024, {R"("shared_expert_intermediate_size": 1024)"}},
      {"qwen3.5-397b", "qwen3_5_moe", 60, 512, 10, 4096, 1024, {R"("shared_expert_intermediate_size": 1024)"}},
      {"deepseek-v2-lite", "deepseek_v2", 27, 64, 6, 2048, 1408, {R"("first_k_dense_replace": 1)"}},
      {"deepseek-v3", "deepseek_v3", 61, 256, 8, 7168, 2048, {fp8}},
      {"deepseek-v4-flash", "deepseek_v4", 43, 256, 6, 4096, 2048, {fp8, fp4_experts}},
      {"deepseek-v4-pro", "deepseek_v4", 61, 384, 6, 7168, 3072, {fp8, fp4_experts, scale_2_5}},
      {"kimi-k2", "kimi_k2", 61, 384, 8, 7168, 2048, {kimi_k2, fp8}},
      {"kimi-k2.5", "kimi_k25", 61, 384, 8, 7168, 2048, {kimi_k2, int4}},
      {"kimi-k3", "kimi_k3", 93, 896, 16, 7168, 3072, {mxfp4, R"("routed_expert_hidden_size": 3584)"}},
      {"glm-4.5", "glm4_moe", 92, 160, 8, 5120, 1536, {scale_2_5, three_dense}},
      {"glm-4.5-air", "glm4_moe", 46, 128, 8, 4096, 1408},
      {"glm-5", "glm_moe_dsa", 78, 256, 8, 6144, 2048},
      {"gpt-oss-20b", "gpt_oss", 24, 32, 4, 2880, 2880, {mxfp4}},
      {"gpt-oss-120b", "gpt_oss", 36, 128, 4, 2880, 2880, {mxfp4}},
      {"llama4-scout", "llama4", 48, 16, 1, 5120, 8192, {R"("intermediate_size": 8192)"}},
      {"llama4-maverick",
       "llama4",
       48,
       128,
       1,
       5120,
       8192,
       {R"("intermediate_size": 8192, "interleave_moe_layer_step": 2)"}},
      {"minimax-m2.5", "minimax_m2", 62, 256, 8, 3072, 1536, {fp8}},
      {"minimax-m3", "minimax_m3", 60, 128, 4, 6144, 3072, {three_dense}},
      {"olmoe-1b-7b", "olmoe", 16, 64, 8, 2048, 1024},
      {"granite-3.0-1b", "granitemoe", 24, 32, 8, 1024, 512},
      {"granite-4.0-h-small", "granitemoehybrid", 40, 72, 10, 4096, 768, {R"("shared_intermediate_size": 1536)"}},
      {"nemotron-3-nano",
       "nemotron_h",
       52,
       128,
       6,
       2688,
       1856,
       {scale_2_5, R"("moe_shared_expert_intermediate_size": 3712)",
        R"("hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME")"}},
      {"nemotron-3-super",
       "nemotron_h",
       0,
       512,
       22,
       4096,
       2688,
       {R"("routed_scaling_factor": 5, "moe_latent_size": 1024, "moe_shared_expert_intermediate_size": 5376)"}},
      {"nemotron-3-ultra",
       "nemotron_h",
       0,
       512,
       22,
       8192,
       5120,
       {R"("routed_scaling_factor": 5, "moe_latent_size": 2048, "moe_shared_expert_intermediate_size": 10240)"}},
      {"gemma-4-26b", "gemma4", 30, 128, 8, 2816, 704, {R"("intermediate_size": 2112)"}},
      {"phi-3.5-moe", "phimoe", 32, 16, 2, 4096, 6400},
      {"ernie-4.5-21b", "ernie4_5_moe", 28, 64, 6, 2560, 1536},
  };
}

Model model_of(const Preset& preset) {
  std::string config = fmt::format(
      R"({{"model_type": "{}", "num_experts": {}, "num_experts_per_tok": {}, "hidden_size": {},
           "moe_intermediate_size": {})",
      preset.model_type, preset.experts, preset.top_k, preset.hidden, preset.intermediate);
  if (preset.layers > 0) config += fmt::format(R"(, "num_hidden_layers": {})", preset.layers);
  for (const std::string_view keys : preset.more_keys) config += fmt::format(", {}", keys);

  Model model = read_config(Node::parse(config + "}"), Node());
  model.name = preset.name;
  for (Layer& layer : model.layers) {
    for (auto& source : layer.sources) source.second = "preset";
  }
  return model;
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Preset& preset : presets()) names.emplace_back(preset.name);
  return names;
}

Model find_model(const std::string& preset_or_path) {
  for (const Preset& preset : presets()) {
    if (preset.name == lower_case(preset_or_path)) return model_of(preset);
  }
  std::error_code error;
  if (std::filesystem::exists(preset_or_path, error) || error) return read_model(preset_or_path);
  throw Failure(Fault::invalid_argument, "the model '{}' is neither a file, a folder nor one of the presets: {}",
                preset_or_path, fmt::join(preset_names(), ", "));
}

}  // namespace moejit::models
