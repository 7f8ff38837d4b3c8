#include <gmock/gmock.h>

#include <ctime>

#include "models/module_rules.hpp"
#include "tests/models/made_up_configs.hpp"

namespace moejit::models {
namespace {

using testing::HasSubstr;

TEST(Quantization, GivesEachLayerItsRealFormat) {
  const auto group = [](std::string_view weights, std::string_view more = R"("targets": ["Linear"])") {
    return fmt::format(R"("quant_method": "compressed-tensors", "config_groups": {{"g": {{"weights": {{{}}}, {}}}}})",
                       weights, more);
  };
  const std::vector<std::pair<std::string, std::string_view>> cases{
      {R"("quant_method": "FP8")", "fp8_tensor 0,1,2,3"},
      {R"("quant_method": "fp8", "weight_block_size": [128, 128],
          "modules_to_not_convert": ["model.layers.1.mlp.experts", "model.layers.2.mlp.gate", "mtp.layers.0"])",
       "fp8_block 0,2,3; bf16 1"},
      {R"("quant_method": "awq", "bits": 4, "modules_to_not_convert": ["gate", "model.layers.0."])",
       "bf16 0; int4 1,2,3"},
      {R"("quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}, "+:.*\\.3\\..*": {"bits": 8}})",
       "int4 0,1,2; int8 3"},
      {R"("quant_method": "auto-round", "bits": 4, "data_type": "int", "extra_config": {"layers\\.[12]\\.": {"bits": 8},
          "model.layers.1.mlp.experts": {"bits": 16, "data_type": "float"}, "lm_head": {"bits": 3}})",
       "int4 0,3; bf16 1; int8 2"},
      {R"("quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "mx_fp")", "mxfp4 0,1,2,3"},
      {R"("quant_method": "gptq", "bits": 4, "modules_in_block_to_quantize": [["self_attn.q_proj"]])", "bf16 0,1,2,3"},
      {R"("quant_method": "gptq", "bits": 4,
          "modules_in_block_to_quantize": [["mlp.experts.0.up_proj"], ["mlp.experts.0.down_proj"]])",
       "int4 0,1,2,3"},
      {R"("quant_method": "awq", "bits": 4, "version": "GEMM", "transform_config": {})", "int4 0,1,2,3"},
      {R"("quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"])", "mxfp4 0,1,2,3"},
      {R"("quant_algo": "NVFP4", "ignore": ["language_model.model.layers.2*", "*.mlp.shared_experts*"])",
       "nvfp4 0,1,3; bf16 2"},
      {R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "FP8"},
          "model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "MXFP8"}})",
       "fp8_tensor 0; nvfp4 1; bf16 2,3"},
      {group(R"("type": "int", "num_bits": 4)") + R"(, "ignore": ["re:.*layers\\.[12]\\.mlp.*", "re:.*mlp.gate$"])",
       "int4 0,3; bf16 1,2"},
      {group(R"("type": "int", "num_bits": 8)", R"("targets": ["Linear"], "input_activations": {})"),
       "int8_w8a8 0,1,2,3"},
      {group(R"("type": "float", "num_bits": 8, "strategy": "channel")", R"("targets": null)"), "fp8_channel 0,1,2,3"},
      {group(R"("type": "float", "num_bits": 4, "group_size": 32)", R"("targets": ["re:.*(up|down)_proj$"])"),
       "mxfp4 0,1,2,3"},
      {group(R"("type": "float", "num_bits": 4, "group_size": 16)", R"("targets": ["re:.*attn.*"])"), "bf16 0,1,2,3"},
      {group(R"("type": "int", "num_bits": 4)", R"("targets": ["Qwen3MoeExperts"])"), "int4 0,1,2,3"},
      {group(R"("type": "int", "num_bits": 4)", R"("targets": ["Qwen3MoeSharedExperts"])"), "bf16 0,1,2,3"},
      {R"("quant_method": "compressed-tensors", "config_groups": {
          "a": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8, "strategy": "channel"}},
          "b": {"targets": ["RoutedExperts"], "weights": {"type": "int", "num_bits": 4, "strategy": "channel"}}})",
       "int4 0,1,2,3"},
      {R"("quant_method": "fp8", "ignore": ["re:(.*)*(.*)*!"])", "fp8_tensor 0,1,2,3"},
      {group(R"("type": "int", "num_bits": 4)") + R"(, "ignore": ["model.layers.0.mlp.experts.0",
          "model.layers.1.mlp.experts.0.up_proj", "model.layers.1.mlp.experts.0.down_proj"])",
       "int4 0,2,3; bf16 1"},
      {R"("quant_method": "gptq", "bits": 4, "dynamic": {"-:.*\\.0\\.mlp.*": {}, "+:.*experts.*": {"bits": 8}})",
       "bf16 0; int8 1,2,3"},
      {R"("quant_method": "gptq", "bits": 4, "modules_in_block_to_quantize": ["layers.2.mlp.experts"])",
       "bf16 0,1,3; int4 2"},
      {R"("quant_method": "awq", "bits": 4, "modules_to_not_convert": [".layers.1.", ".*layers.2.*", "model\\.layers\\.3"])",
       "int4 0; bf16 1,2,3"},
      {R"("quant_method": "intel/auto-round", "bits": 4)", "int4 0,1,2,3"},
      {R"("quant_algo": "NVFP4", "ignore": ["language_model.layers.0.mlp*", "language_model.backbone.layers.1*"])",
       "bf16 0,1; nvfp4 2,3"},
      {R"("quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4"})", "nvfp4 0,1,2,3"},
      {R"("quant_method": "fp8", "weight_block_size": [128, 128], "store_dtype": "mxfp4")", "mxfp4 0,1,2,3"},
      {R"("quant_method": "mxfp8", "moe_quant_algo": "NVFP4")", "nvfp4 0,1,2,3"},
      {R"("quant_method": "compressed-tensors", "config_groups": null, "kv_cache_scheme": {})", "bf16 0,1,2,3"},
      {group(R"("type": "float", "num_bits": 8, "strategy": "block", "block_structure": "128x128")"),
       "fp8_block 0,1,2,3"},
      {"", "bf16 0,1,2,3"},
  };
  for (const auto& [settings, expected] : cases) {
    EXPECT_EQ(formats_of(read_keys("qwen3_moe", fmt::format(R"("quantization_config": {{{}}})", settings))), expected)
        << settings;
  }
}

Layer quantised_layer(std::string_view type, std::string_view settings, std::string_view more = R"("top_k": 50)") {
  return read_keys(type, fmt::format(R"({}, "quantization_config": {{{}}})", more, settings)).layers.at(0);
}

TEST(Quantization, ReadsEachToolsDetailsAndShowsTheirKeys) {
  using enum WeightFormat;
  const auto group = [](std::string_view weights, std::string_view inputs = "null") {
    return fmt::format(R"("config_groups": {{"g": {{"weights": {{{}}}, "input_activations": {}}}}})", weights, inputs);
  };
  const std::string e4m3 = R"("type": "float", "num_bits": 8)";
  const std::vector<std::tuple<std::string, Spec, std::string, std::string>> cases{
      {R"("quant_method": "gptq", "bits": 4, "group_size": 64, "sym": false, "desc_act": true)",
       {.weights = int4, .group_size = 64, .zero_points = true, .scale_dtype = DType::fp16, .act_order = true},
       "act_order",
       "desc_act"},
      {R"("quant_method": "gptq", "bits": 8, "group_size": -1, "desc_act": true)",
       {.weights = int8, .group_size = 0, .scale_dtype = DType::fp16},
       "scale_dtype",
       "quant_method"},
      {R"("quant_method": "gptq", "bits": 4, "dynamic": {"+:.*experts.*": {"group_size": 32}})",
       {.weights = int4, .group_size = 32, .scale_dtype = DType::fp16},
       "group_size",
       "dynamic.+:.*experts.*.group_size"},
      {R"("quant_method": "awq", "w_bit": 4, "q_group_size": 32)",
       {.weights = int4, .group_size = 32, .zero_points = true, .scale_dtype = DType::fp16},
       "group_size",
       "q_group_size"},
      {group(R"("type": "int", "num_bits": 4, "group_size": 32, "symmetric": false, "actorder": "group")"),
       {.weights = int4, .group_size = 32, .zero_points = true, .act_order = true},
       "zero_points",
       "config_groups.g.weights.symmetric"},
      {group(R"("type": "int", "num_bits": 8, "strategy": "channel", "actorder": "weight")"),
       {.weights = int8, .group_size = 0},
       "group_size",
       "config_groups.g.weights.strategy"},
      {group(e4m3, R"({"dynamic": false})"),
       {.weights = fp8_tensor, .static_scales = true},
       "static_scales",
       "config_groups.g.input_activations.dynamic"},
      {group(e4m3, R"({"dynamic": true})"),
       {.weights = fp8_tensor},
       "static_scales",
       "config_groups.g.input_activations.dynamic"},
      {R"("quant_method": "fp8", "activation_scheme": "static")",
       {.weights = fp8_tensor, .static_scales = true},
       "static_scales",
       "activation_scheme"},
      {group(e4m3), {.weights = fp8_tensor, .weight_only = true}, "weight_only", "config_groups.g.input_activations"},
      {R"("quant_algo": "FP8_PB_WO")", {.weights = fp8_block, .weight_only = true}, "weight_only", "quant_algo"},
      {R"("quant_algo": "W8A16")", {.weights = int8_w8a8, .weight_only = true}, "weight_only", "quant_algo"},
      {R"("quant_algo": "FP8")", {.weights = fp8_tensor, .static_scales = true}, "static_scales", "quant_algo"},
  };
  for (auto [settings, expected, field, key] : cases) {
    std::tie(expected.experts, expected.top_k, expected.hidden, expected.intermediate) = std::tuple(16, 2, 64, 96);
    const Layer layer = quantised_layer("mixtral", settings);
    EXPECT_EQ(layer.spec, expected) << settings;
    EXPECT_EQ(layer.sources.at(field), "quantization_config." + key);
  }
  const std::string whole_rows = group(R"("type": "int", "num_bits": 4)");
  EXPECT_EQ(quantised_layer("mixtral", whole_rows, R"("dtype": "float16")").spec.scale_dtype, DType::fp16);
  EXPECT_THAT(error_of([] { quantised_layer("mixtral", R"("quant_method": "awq", "bits": 4, "group_size": 16)"); }),
              HasSubstr("group_size is 16"));
}

TEST(Quantization, RefusesByItsKeyWhatWouldChangeTheResult) {
  const std::vector<std::array<std::string_view, 2>> cases{
      {R"("quant_algo": "NVFP4_AWQ", "pre_quant_scale": true)", "pre_quant_scale is true"},
      {R"("quant_algo": "W4A16_AWQ")", R"(quant_algo is "W4A16_AWQ")"},
      {R"("quant_algo": "NVFP4", "group_size": 32)", "group_size is 32"},
      {R"("quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin")", R"(checkpoint_format is "marlin")"},
      {R"("config_groups": {}, "transform_config": {"config_groups": {"r": {}}})", "transform_config is an object"},
      {R"("quant_method": "awq", "bits": 4, "version": "gemv")", R"(version is "gemv")"},
      {R"("quant_method": "auto-round", "bits": 8, "data_type": "mx_fp")", R"(data_type is "mx_fp")"},
      {R"("quant_method": "gptq", "bits": 4, "format": "marlin")", R"(format is "marlin")"},
      {R"("quant_method": "gptq", "bits": 4, "is_marlin_format": true)", "is_marlin_format is true"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", R"(fmt is "e5m2")"},
      {R"("config_groups": {}, "format": "marlin-24")", R"(format is "marlin-24")"},
      {R"("config_groups": {"g": {"weights": {"type": "int", "num_bits": 8, "strategy": "block"}}})",
       R"(strategy is "block")"},
      {R"("config_groups": {"g": {"weights": {"type": "float", "num_bits": 8, "strategy": "block",
                                              "block_structure": "64x64"}}})",
       R"(block_structure is "64x64")"},
  };
  for (const auto& row : cases) EXPECT_THAT(error_of([&] { quantised_layer("mixtral", row[0]); }), HasSubstr(row[1]));
  EXPECT_THAT(error_of([] { read_keys("mixtral", R"("quantization": {"bits": 4})"); }), HasSubstr("quantization."));
}

TEST(Quantization, LeavesOutASharedExpertThatThePlanCannotHold) {
  const std::string fp8 = R"("quant_method": "fp8")";
  const std::string one = R"("n_shared_experts": 1)";
  EXPECT_EQ(
      quantised_layer("glm4_moe", fp8 + R"(, "ignore": ["re:.*shared_expert_gate$"])", one).spec.shared_intermediate,
      96);
  const std::vector<std::pair<Layer, std::string>> cases{
      {quantised_layer("glm4_moe", fp8 + R"(, "ignore": ["*.mlp.shared_experts"])", one),
       "it is 16-bit, and the routed experts are fp8_tensor"},
      {quantised_layer("glm4_moe", R"("quant_method": "gptq", "bits": 4, "desc_act": true)", one), "act_order"},
      {quantised_layer("glm4_moe", R"("quant_method": "mxfp4")", R"("n_shared_experts": 2)"), "a multiple of 64"},
      {find_model("deepseek-v4-flash").layers[0], "it is fp8_block, and the routed experts are mxfp4"},
      {find_model("kimi-k2.5").layers[0], "int4 in groups of 32"},
      {shard(find_model("deepseek-v3").layers[0], {.ep = 32}), "cut a scale block"},
  };
  for (const auto& [layer, reason] : cases) {
    EXPECT_EQ(layer.spec.shared_intermediate, 0);
    EXPECT_THAT(note_of(layer), HasSubstr(reason));
  }
}

TEST(Quantization, ExpertDtypeOverridesTheMethod) {
  const Layer layer =
      read_keys("deepseek_v4", R"("expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8"})").layers.at(0);
  EXPECT_EQ(layer.spec.weights, WeightFormat::mxfp4);
  EXPECT_EQ(layer.sources.at("weights"), "expert_dtype");
  EXPECT_EQ(read_keys("deepseek_v4", R"("expert_dtype": "fp4")").layers.at(0).spec.weights, WeightFormat::native);
}

TEST(Quantization, FindsGranitesStackedProjections) {
  const Model model = read_keys("granitemoe", R"("quantization_config": {"quant_method": "fp8",
      "ignore": ["re:.*1.block_sparse_moe.(in|out)put_linear$"]})");
  EXPECT_EQ(formats_of(model), "fp8_tensor 0,2,3; bf16 1");
}

TEST(ModuleRules, ARegularExpressionNeedsNoneOfItsOptionalText) {
  for (const char* pattern : {"attn|model", "models?", "modelx*", "modelx{0,2}", "(attn|mod)el", "[lm]odel",
                              "(attn)?model", "x[(]|model", R"(x\(|model)", R"(\x6dodel\.\w+\.\d)", "(?!attn)model"}) {
    ModuleRules rules;
    rules.add_regex(pattern, ModuleRules::Anchor::start, Node(), [] { return Format{WeightFormat::int4}; });
    EXPECT_EQ(rules.format_of({"model.layers.1"}, [] { return Format{}; }).weights, WeightFormat::int4) << pattern;
  }
}

TEST(Quantization, ReadsAPatternForEachModuleQuickly) {
  std::string patterns = R"("lm_head": {})";
  for (int i = 0; i < 500; ++i) patterns += fmt::format(R"(, ".*layers\\.{}\\.mlp\\.gate.*": {{"bits": 16}})", i);
  const std::clock_t start = std::clock();
  quantised_layer("glm4_moe",
                  fmt::format(R"("quant_method": "auto-round", "bits": 4, "extra_config": {{{}}})", patterns),
                  R"("num_hidden_layers": 16)");
  EXPECT_LT(std::clock() - start, 3 * CLOCKS_PER_SEC);
}

TEST(Quantization, OnlySixteenBitWeightsAreTransposed) {
  EXPECT_TRUE(read_text(config_text("gpt_oss")).layers.at(0).spec.transposed);
  EXPECT_FALSE(find_model("gpt-oss-20b").layers.at(0).spec.transposed);
}

TEST(Quantization, LimitsPatterns) {
  const std::string keys = fmt::format(R"("quantization_config": {{"quant_method": "fp8", "ignore": [{}]}})",
                                       fmt::join(std::vector<std::string>(max_patterns + 1, "\"a*\""), ","));
  EXPECT_THAT(error_of([&] { read_keys("mixtral", keys); }), HasSubstr("may have 4096 patterns"));
}

}  // namespace
}  // namespace moejit::models
