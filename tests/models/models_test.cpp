#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ctime>
#include <fstream>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "models/config.hpp"
#include "models/module_rules.hpp"
#include "tests/scratch_folder.hpp"

namespace moejit::models {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Later keys replace earlier ones.
std::string config_text(std::string_view type, std::string_view keys = R"("top_k": 50)") {
  return fmt::format(R"({{"model_type": "{}", "num_hidden_layers": 4, "num_experts": 16, "num_experts_per_tok": 2,
      "hidden_size": 64, "moe_intermediate_size": 96, "intermediate_size": 18432, {}}})",
                     type, keys);
}

Model read_text(std::string_view text) { return read_config(Node::parse(text), Node()); }
Model read_keys(std::string_view type, std::string_view keys) { return read_text(config_text(type, keys)); }

template <class Function>
std::string error_of(Function function) {
  try {
    function();
  } catch (const Failure& failure) {
    return failure.what();
  }
  return "no error";
}

std::string note_of(const Layer& layer) { return layer.left_out.value_or(LeftOut{}).note; }

/// "bf16 0,1; int4 2".
std::string formats_of(const Model& model) {
  std::vector<std::string> parts;
  for (const Layer& layer : model.layers) {
    parts.push_back(fmt::format("{} {}", codegen::weights_name(layer.spec), fmt::join(layer.indices, ",")));
  }
  return fmt::to_string(fmt::join(parts, "; "));
}

TEST(Config, TakesTheLanguageModelsExpertValuesAndShowsTheirKeys) {
  const Model model = read_text(fmt::format(
      R"({{"model_type": "qwen3_5_moe", "dtype": "float16", "vision_config": {{"hidden_size": 1152}}, "text_config": {}}})",
      config_text("qwen3_5_moe_text", R"("top_k": 50, "shared_expert_intermediate_size": 128)")));
  ASSERT_EQ(model.layers.size(), 1);
  const Layer& layer = model.layers[0];
  EXPECT_EQ(layer.spec, (Spec{.experts = 16,
                              .top_k = 2,
                              .hidden = 64,
                              .intermediate = 96,
                              .dtype = DType::fp16,
                              .shared_intermediate = 128,
                              .shared_gate = true}));
  EXPECT_EQ(layer.sources.at("intermediate"), "text_config.moe_intermediate_size");
  EXPECT_EQ(layer.sources.at("dtype"), "dtype");
  EXPECT_EQ(layer.sources.at("router"), "model_type");
}

TEST(Config, ReadsSizesUnderFfnConfig) {
  const Layer layer = read_text(R"({"model_type": "dbrx", "d_model": 64, "n_layers": 2,
      "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 16, "moe_top_k": 4, "ffn_act_fn": "silu"}})")
                          .layers.at(0);
  EXPECT_EQ(layer.spec, (Spec{.experts = 16, .top_k = 4, .hidden = 64, .intermediate = 96}));
  EXPECT_EQ(layer.sources.at("top_k"), "ffn_config.moe_top_k");
}

TEST(Config, AnAbsentKeyTakesTheFamilysDefaultAndANullOneIsOff) {
  const Layer absent = read_text(config_text("deepseek_v3")).layers.at(0);
  EXPECT_EQ(absent.spec, (Spec{.experts = 16,
                               .top_k = 2,
                               .hidden = 64,
                               .intermediate = 96,
                               .router = Router::sigmoid_grouped,
                               .routed_scale = 2.5F,
                               .groups = 8,
                               .top_groups = 4,
                               .shared_intermediate = 96}));
  EXPECT_EQ(absent.sources.at("groups"), "default for deepseek_v3");
  const Model null = read_keys("deepseek_v3", R"("n_group": null, "topk_group": null, "n_shared_experts": null,
      "routed_scaling_factor": null)");
  EXPECT_EQ(null.layers.at(0).spec,
            (Spec{.experts = 16, .top_k = 2, .hidden = 64, .intermediate = 96, .router = Router::sigmoid_grouped}));
}

TEST(Config, FindsTheLayersThatHaveExperts) {
  const std::vector<std::array<std::string_view, 3>> cases{
      {"qwen3_moe", R"("decoder_sparse_step": 2, "mlp_only_layers": [1])", "bf16 3"},
      {"deepseek_v3", R"("first_k_dense_replace": 1, "moe_layer_freq": 2)", "bf16 2"},
      {"minimax_m3", R"("moe_layer_freq": [0, 1, 1, 0, 1])", "bf16 1,2"},
      {"nemotron_h", R"("hybrid_override_pattern": "ME*-E")", "bf16 1,4"},
      {"ernie4_5_moe", R"("moe_layer_end_index": 2)", "bf16 1,2"},
      {"ernie4_5_vl_moe", R"("moe_intermediate_size": [96, 32], "moe_layer_start_index": [2, 2])",
       "bf16 2,3; bf16 2,3"},
      {"step3p5", R"("moe_layers_enum": "0, 2,3", "swiglu_limits": [0, 0, 0, 7])", "bf16 0,2; bf16 3"},
      {"mixtral", R"("num_hidden_layers": null)", "bf16 "},
  };
  for (const auto& [type, keys, expected] : cases) EXPECT_EQ(formats_of(read_keys(type, keys)), expected) << keys;
}

TEST(Config, HashLayersAreDistinct) {
  const Model model = read_keys("deepseek_v4", R"("num_hash_layers": 1)");
  ASSERT_EQ(formats_of(model), "bf16 0; bf16 1,2,3");
  EXPECT_TRUE(model.layers[0].spec.hash_routing);
  EXPECT_FALSE(model.layers[1].spec.hash_routing);
}

TEST(Config, SaysWhenASharedExpertCannotBeFused) {
  const Layer latent = read_keys("nemotron_h", R"("moe_latent_size": 32)").layers.at(0);
  EXPECT_EQ(latent.spec.hidden, 32);
  for (const Layer& layer : {latent, read_text(config_text("gemma4")).layers.at(0),
                             read_keys("deepseek_v2", R"("mlp_bias": true)").layers.at(0)}) {
    EXPECT_EQ(layer.spec.shared_intermediate, 0);
    EXPECT_THAT(note_of(layer), HasSubstr("is left to the caller"));
  }
}

TEST(Config, ErrorsNameTheKey) {
  const std::vector<std::array<std::string_view, 3>> cases{
      {"new_moe", R"("top_k": 50)", R"(model_type is "new_moe"; for a model that is none of these)"},
      {"llama", R"("num_experts": null)", "seems to be a dense model"},
      {"granitemoehybrid", R"("num_experts": 0)", "num_experts is 0; without experts this is a dense model"},
      {"gemma4", R"("enable_moe_block": false)", "enable_moe_block is false; this is a dense model"},
      {"nemotron_h", R"("hybrid_override_pattern": "M-M*")", "hybrid_override_pattern is \"M-M*\"; none of these"},
      {"deepseek_v3", R"("scoring_func": "tanh")",
       R"(scoring_func is "tanh"; the router of deepseek_v3 scores by sigmoid)"},
      {"deepseek_v2", R"("topk_method": "noaux_tc")", "topk_method is"},
      {"mixtral", R"("hidden_act": "mish")", "hidden_act is \"mish\""},
      {"kimi_k3", R"("hidden_act": "situ", "activation_situ_beta": 2)", "activation_situ_beta is 2"},
      {"qwen3_moe", R"("moe_intermediate_size": null)", "moe_intermediate_size is null"},
      {"mixtral", R"("num_local_experts": 8)", "num_experts is 16; num_local_experts means the same but is 8"},
      {"mixtral", R"("hidden_size": 64.5)", "hidden_size is 64.5; it must be a 32-bit integer"},
      {"mixtral", R"("hidden_size": 4294967360)", "hidden_size is 4294967360"},
      {"mixtral", R"("num_hidden_layers": 2000000000)", "at most 1024 layers"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step is 0; it must be at least 1"},
      {"glm4_moe", R"("routed_scaling_factor": NaN)", "routed_scaling_factor is \"NaN\""},
      {"glm4_moe", R"("mlp_layer_types": ["sparse"])", "mlp_layer_types is a list of 1; num_hidden_layers is 4"},
      {"mixtral", R"("text_config": 3)", "text_config is 3; it must be an object"},
      {"mixtral", R"("quantization_config": {"quant_method": "bitsandbytes"})", "quantization_config.quant_method is"},
      {"mixtral", R"("quantization_config": {"quant_method": "gptq", "bits": 3})", "quantization_config.bits is 3"},
      {"mixtral", R"("quantization_config": {"quant_method": "fp8", "ignore": ["re:("]})", "ignore.0 is \"re:(\""},
      {"mixtral", R"("quantization_config": {"quant_method": "fp8", "ignore": ["w2"]})", "a layer has one format"},
  };
  for (const auto& row : cases) EXPECT_THAT(error_of([&] { read_keys(row[0], row[1]); }), HasSubstr(row[2]));
}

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
  };
  for (const auto& row : cases) EXPECT_THAT(error_of([&] { quantised_layer("mixtral", row[0]); }), HasSubstr(row[1]));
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

class Files : public testing::Test {
 protected:
  std::filesystem::path write(const std::string& name, std::string_view text) {
    std::ofstream(folder_.path() / name, std::ios::binary) << text;
    return folder_.path() / name;
  }

 private:
  ScratchFolder folder_;
};

TEST_F(Files, ReadsJsonAsPythonAndWindowsWriteIt) {
  const std::string keys =
      "\r\n\"limits\": [NaN, -Infinity, Infinity], \"name\": \"NaN \\\" NaN \\\\\", \"x\": NaN\r\n";
  EXPECT_EQ(read_model(write("config.json", "\xEF\xBB\xBF" + config_text("mixtral", keys))).layers.at(0).spec,
            read_text(config_text("mixtral")).layers.at(0).spec);
}

TEST_F(Files, FindsTheSideFile) {
  const auto folder = write("config.json", config_text("qwen3_moe")).parent_path();
  const auto side_file = write("hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4",
      "exclude_modules": ["model.layers.0.mlp.gate", "model.layers.3.mlp*"]}})");
  const Model model = read_model(folder);
  EXPECT_EQ(formats_of(model), "nvfp4 0,1,2; bf16 3");
  EXPECT_EQ(model.layers[0].sources.at("weights"), "hf_quant_config.json: quantization.quant_algo");
  EXPECT_THAT(error_of([&] { std::ignore = read_model(side_file); }), HasSubstr("beside the model's config.json"));
}

TEST_F(Files, RefusesWhatIsNotAConfig) {
  const auto error_for = [](const std::filesystem::path& path) {
    return error_of([&] { std::ignore = read_model(path); });
  };
  EXPECT_THAT(error_for(write("cut.json", R"({"model_type": "mix\)")), HasSubstr("cut.json: this is not JSON"));
  EXPECT_THAT(error_for(write("list.json", std::string(50000, '[') + std::string(50000, ']'))),
              HasSubstr("a JSON object"));
  const auto large = write("weights.bin", "");
  EXPECT_THAT(error_for(large.parent_path()), HasSubstr("config.json: cannot be read: No such file"));
  std::filesystem::resize_file(large, max_config_bytes + 1);
  EXPECT_THAT(error_for(large), HasSubstr("over 64 MiB"));
}

TEST(Presets, CanAllBeBuilt) {
  for (const std::string& name : preset_names()) {
    for (const Layer& layer : find_model(name).layers) EXPECT_EQ(why_refused(layer.spec), std::nullopt) << name;
  }
  EXPECT_THAT(error_of([] { std::ignore = find_model("qwen9"); }), HasSubstr("qwen3-30b"));
}

TEST(Presets, HaveTheRealModelsArithmetic) {
  const auto spec_of = [](const std::string& name) { return find_model(name).layers.at(0).spec; };
  EXPECT_EQ(spec_of("Mixtral-8x7B"), (Spec{.experts = 8, .top_k = 2, .hidden = 4096, .intermediate = 14336}));
  EXPECT_EQ(spec_of("qwen3-30b"), (Spec{.experts = 128, .top_k = 8, .hidden = 2048, .intermediate = 768}));
  EXPECT_EQ(spec_of("qwen3.5-35b"), (Spec{.experts = 256,
                                          .top_k = 8,
                                          .hidden = 2048,
                                          .intermediate = 512,
                                          .shared_intermediate = 512,
                                          .shared_gate = true}));
}

TEST(Shard, SlicesWidthsAndExperts) {
  const Spec spec = shard(find_model("deepseek-v3").layers[0], {.tp = 2, .ep = 4, .ep_rank = 3}).spec;
  EXPECT_THAT(
      (std::array{spec.intermediate, spec.shared_intermediate, spec.experts, spec.local_experts, spec.first_expert}),
      ElementsAre(1024, 256, 256, 64, 192));
}

TEST(Shard, OnlyTheFirstTensorParallelRankAddsTheDownBias) {
  const Layer layer = find_model("gpt-oss-20b").layers[0];
  EXPECT_TRUE(shard(layer, {.tp = 2, .ep = 2, .ep_rank = 1}).spec.down_bias);
  EXPECT_FALSE(shard(layer, {.tp = 2, .tp_rank = 1}).spec.down_bias);
}

TEST(Shard, RefusesASliceThatNoImportCanMake) {
  const Layer layer = find_model("gpt-oss-20b").layers[0];
  EXPECT_THAT(error_of([&] { std::ignore = shard(layer, {.tp = 4}); }),
              HasSubstr("mxfp4's scale groups; use one of 1, 2, 3, 5, 6, 9, 10, 15, 18, 30, 45, 90"));
  Layer other{.spec = {.experts = 8, .top_k = 2, .hidden = 128, .intermediate = 384},
              .indices = {},
              .sources = {},
              .notes = {}};
  other.spec.weights = WeightFormat::nvfp4;
  EXPECT_EQ(shard(other, {.tp = 8}).spec.intermediate, 48);
  other.spec.weights = WeightFormat::int4;
  EXPECT_EQ(shard(other, {.tp = 2}).spec.intermediate, 192);
  EXPECT_THAT(error_of([&] { std::ignore = shard(other, {.tp = 4}); }), HasSubstr("use one of 1, 2, 3, 6,"));
}

TEST(Shard, ErrorsNameTheKeyAndTheSplitsThatWork) {
  const Layer layer = read_keys("qwen2_moe", R"("shared_expert_intermediate_size": 16)").layers.at(0);
  const auto error_for = [&](const Shard& rank) { return error_of([&] { std::ignore = shard(layer, rank); }); };
  EXPECT_EQ(error_for({.tp = 8}),
            "--tp is 8, but intermediate is 96 (from moe_intermediate_size) and has no 8 equal parts "
            "that are multiples of 8; use one of 1, 2, 3, 4, 6, 12");
  EXPECT_THAT(error_for({.ep = 32}), HasSubstr("experts is 16 (from num_experts)"));
  EXPECT_THAT(error_for({.tp = 2, .ep = 2}), HasSubstr("shared_expert_intermediate_size"));
  EXPECT_THAT(error_for({.tp = 0}), HasSubstr("--tp is 0"));
  EXPECT_THAT(error_for({.ep = 2, .ep_rank = 2}), HasSubstr("--ep-rank is 2"));
  EXPECT_THAT(error_of([] { std::ignore = shard(find_model("minimax-m2.5").layers[0], {.tp = 8}); }),
              HasSubstr("multiples of 128, the side of a scale block; use one of 1, 2, 3, 4, 6, 12"));
}

}  // namespace
}  // namespace moejit::models
