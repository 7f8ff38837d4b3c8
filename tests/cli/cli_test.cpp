#include "tests/cli/program.hpp"

namespace moejit {
namespace {

TEST_F(Cli, DescribesAFolderWithEachValuesKey) {
  std::ofstream(folder.path() / "config.json") << R"({"model_type": "glm4_moe", "num_hidden_layers": 4,
      "n_routed_experts": 8, "num_experts_per_tok": 2, "hidden_size": 64, "moe_intermediate_size": 32,
      "routed_scaling_factor": 2.827})";
  const json layer = report("describe . --tp 2")["layers"].at(0);
  EXPECT_EQ(layer["intermediate"], 16);
  EXPECT_EQ(layer["weights"], "bf16");
  EXPECT_EQ(layer["routed_scale"], 2.827);
  EXPECT_EQ(layer["sources"]["intermediate"], "moe_intermediate_size / --tp");
  EXPECT_THAT(run("describe .").out,
              testing::AllOf(HasSubstr("layers 1-3"), testing::ContainsRegex("experts +8 +n_routed_experts")));
}

TEST_F(Cli, FlagsReplaceAPresetsValues) {
  const json layers =
      report("describe --weights FP16 deepseek-v4-flash --no-hash-routing --routed-scale -0.5")["layers"];
  ASSERT_EQ(layers.size(), 1);
  EXPECT_EQ(layers[0]["layer_indices"].size(), 43);
  EXPECT_EQ(layers[0]["dtype"], "fp16");
  EXPECT_EQ(layers[0]["weights"], "fp16");
  EXPECT_EQ(layers[0]["routed_scale"], -0.5);
  EXPECT_EQ(layers[0]["router"], "sqrtsoftplus");
  EXPECT_EQ(report("describe qwen3.5-35b --shared-intermediate 0")["layers"][0]["shared_gate"], false);
  EXPECT_EQ(report("describe --renormalize=false " + small_layer)["layers"][0]["renormalize"], false);
}

TEST_F(Cli, AnotherFormatDropsWhatBelongedToTheModelsOwn) {
  EXPECT_EQ(report("describe kimi-k2.5 --weights int4")["layers"][0]["group_size"], 32);
  EXPECT_EQ(report("describe kimi-k2.5 --weights int8")["layers"][0]["group_size"], 128);
  EXPECT_EQ(report("describe llama4-scout --weights fp8_channel")["layers"][0]["transposed"], false);
  EXPECT_EQ(report("describe gpt-oss-20b --weights fp8_block")["layers"][0]["interleaved"], false);
  EXPECT_EQ(report("describe qwen1.5-a2.7b --weights int4 --group-size 32 --tp 4")["layers"][0]["shared_intermediate"],
            0);
  EXPECT_EQ(report("describe kimi-k2.5 --weights bf16")["layers"][0]["group_size"], 128);
}

TEST_F(Cli, ASharedExpertIsPutBackWithItsGate) {
  std::ofstream(folder.path() / "config.json") << R"({"model_type": "qwen3_next", "num_experts": 8,
      "num_experts_per_tok": 2, "hidden_size": 128, "moe_intermediate_size": 128,
      "quantization_config": {"quant_method": "awq", "bits": 4, "modules_to_not_convert": ["shared_expert"]}})";
  EXPECT_THAT(run("describe .").out, HasSubstr("The gated shared expert, 512 wide, is left to the caller"));
  const json layer = report("describe . --weights bf16 --shared-intermediate 512")["layers"][0];
  EXPECT_EQ(layer["shared_gate"], true);
  EXPECT_EQ(layer["notes"], json::array());
}

TEST_F(Cli, WeightsReplaceAFormatThatIsNotKnown) {
  std::ofstream(folder.path() / "config.json") << R"({"model_type": "mixtral", "num_experts": 8,
      "num_experts_per_tok": 2, "hidden_size": 64, "intermediate_size": 32,
      "quantization_config": {"quant_method": "bitsandbytes"}})";
  EXPECT_THAT(run("describe .").err, HasSubstr("give --weights bf16"));
  EXPECT_EQ(report("describe . --weights bf16")["layers"][0]["weights"], "bf16");
  EXPECT_EQ(run("describe . --weights BF16").err, "");
  EXPECT_THAT(run("describe . --weights int4").err,
              testing::AllOf(HasSubstr("flags alone"), HasSubstr("bitsandbytes")));
}

TEST_F(Cli, APaddedNumberIsDecimal) {
  EXPECT_EQ(report("describe qwen3-30b --ep 016 --ep-rank 010")["layers"][0]["first_expert"], 80);
  EXPECT_EQ(report("describe qwen3-30b --ep 16 --ep-rank 00")["layers"][0]["first_expert"], 0);
}

TEST_F(Cli, AnotherActivationDropsWhatItDoesNotUse) {
  EXPECT_EQ(report("describe deepseek-v4-flash --activation swiglu")["layers"][0]["activation_limit"], 7);
  EXPECT_EQ(report("describe deepseek-v4-flash --activation swiglu_oai")["layers"][0]["activation_limit"], 10);
  EXPECT_EQ(report("describe gpt-oss-20b --activation relu2")["layers"][0]["interleaved"], false);
  EXPECT_THAT(run("describe qwen3-30b --activation-limit 10").err, HasSubstr("does not clamp"));
}

TEST_F(Cli, ErrorsGoToStandardErrorWithAStatus) {
  const std::vector<std::tuple<std::string, int, std::string>> cases{
      {"", 2, "command is required"},
      {"explain", 2, "explain"},
      {"describe qwen3-30b mixtral-8x7b", 2, "mixtral-8x7b"},
      {"source qwen3-30b --tokens 1", 2, "--arch"},
      {"describe --experts 8 --hidden 64", 1, "--top-k, --intermediate"},
      {"describe qwen3-30b --hidden 100", 1, "hidden is 100"},
      {"describe qwen3-30b --top-k 2x", 1, "--top-k is '2x'"},
      {"describe qwen3-30b --router best", 1, "--router is 'best'; use one of softmax"},
      {"describe qwen3-30b --weights bf16 --dtype fp16", 1, "--weights is bf16 but --dtype is fp16"},
      {"describe qwen3-30b --tp 5", 1, "--tp is 5"},
      {"describe qwen3-30b --experts 2147483647 --ep 7", 1, "--ep is 7"},
      {"bench --suite .", 1, "it is a folder"},
      {"describe deepseek-v3 --ep 32 --shared-intermediate 2048", 1, "32 equal parts of it would cut"},
      {"describe qwen3-30b --weights fp8", 1, "when not bf16 or fp16"},
      {"bench qwen3-30b --tokens 1,0", 2, "--tokens"},
      {"describe qwen3-30b >/dev/full", 1, "cannot write"},
      {"source qwen3-30b --arch sm_75 --tokens 1", 1, "sm_80 or newer"},
      {"source qwen3-30b --arch sm_90a --tokens 0", 1, "--tokens is 0"},
      {"source qwen3-30b --arch sm_90a --tokens 1 --config fast", 1, "--config is 'fast'"},
      {"build deepseek-v3 --transposed --arch sm_90a --cache cache", 1, "weights is fp8_block"},
      {"describe qwen3-30b --zero-points", 1, "zero_points is set"},
  };
  for (const auto& [arguments, status, message] : cases) {
    const Result result = run(arguments);
    EXPECT_EQ(result.status, status) << arguments;
    EXPECT_EQ(result.out, "") << arguments;
    EXPECT_THAT(result.err, HasSubstr(message));
  }
}

TEST_F(Cli, PrintsSourceForTheLayerAndArchitecture) {
  const std::string command = "source qwen3-30b --arch sm_90 --tokens 300";
  const json source = report(command);
  EXPECT_EQ(source["arch"], "sm_90a");
  const json kernel = source["kernels"].at(0);
  EXPECT_THAT(run(command).out, testing::AllOf(HasSubstr(kernel["source"].get<std::string>()), HasSubstr("768")));
  EXPECT_EQ(report(command + " --config " + kernel["config"].get<std::string>())["kernels"][0]["config"],
            kernel["config"]);
  EXPECT_EQ(report(command + " --portable")["arch"], "sm_90");
}

TEST_F(Cli, TheSecondBuildCompilesNothing) {
  const std::string command = "build --arch sm_90a --max-tokens 1 --cache cache " + small_layer;
  EXPECT_EQ(run(command + " --no-compile").status, 1);
  const json first = report(command);
  EXPECT_GT(first["compiled"], 0);
  EXPECT_EQ(first["cached"], 0);
  const json second = report(command + " --no-compile");
  EXPECT_EQ(second["compiled"], 0);
  EXPECT_EQ(second["cached"], first["compiled"]);
}

TEST_F(Cli, ABuildCoversEveryRankUnlessOneIsNamed) {
  const std::string command =
      "build --arch sm_90a --max-tokens 1 --cache cache --tp 4 --ep 2 --down-bias " + small_layer;
  EXPECT_EQ(report(command)["specs"], 4);
  EXPECT_EQ(report(command + " --no-compile --ep-rank 1")["specs"], 2);
  EXPECT_EQ(report(command + " --no-compile --ep-rank 1 --tp-rank 3")["specs"], 1);
}

}  // namespace
}  // namespace moejit
