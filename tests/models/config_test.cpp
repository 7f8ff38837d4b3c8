#include <gmock/gmock.h>

#include <fstream>

#include "tests/models/made_up_configs.hpp"
#include "tests/scratch_folder.hpp"

namespace moejit::models {
namespace {

using testing::HasSubstr;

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

TEST_F(Files, DoesNotTakeAnOlderGptqCheckpointForSixteenBits) {
  const auto folder = write("config.json", config_text("mixtral")).parent_path();
  write("quantize_config.json", R"({"bits": 4})");
  EXPECT_THAT(error_of([&] { std::ignore = read_model(folder); }), HasSubstr("quantize_config.json lies beside it"));
  EXPECT_EQ(formats_of(read_model(folder, Quantization::ignored)), "bf16 0,1,2,3");
  write("config.json", config_text("mixtral", R"("quantization_config": {"quant_method": "gptq", "bits": 4})"));
  EXPECT_EQ(formats_of(read_model(folder)), "int4 0,1,2,3");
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

}  // namespace
}  // namespace moejit::models
