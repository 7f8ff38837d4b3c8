#include <gmock/gmock.h>

#include <random>

#include "codegen/choice.hpp"
#include "codegen/launch.hpp"
#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Spec qwen{.experts = 256, .top_k = 8, .hidden = 2048, .intermediate = 512};

Spec random_spec(std::mt19937& random) {
  const auto pick = [&](std::initializer_list<int> values) { return values.begin()[random() % values.size()]; };
  Spec spec{.experts = pick({1, 8, 60, 257, 1025, 2048}),
            .hidden = pick({16, 128, 2880, 7168, max_width}),
            .intermediate = pick({128, 768, 14336}),
            .weights = static_cast<WeightFormat>(random() % names<WeightFormat>.size())};
  spec.top_k = std::min(spec.experts, pick({1, 2, 8, 22, 32}));
  spec.activation = pick({0, 1}) == 0 ? Activation::swiglu : Activation::relu2;
  spec.transposed = spec.weights == WeightFormat::native && pick({0, 1}) == 0;
  spec.zero_points = packing_of(spec).is_integer() && pick({0, 1}) == 0;
  if (packing_of(spec).is_integer()) spec.group_size = pick({0, 32, 128});
  spec.weight_only = is_bytewise(spec) && pick({0, 1}) == 0;
  spec.batch_invariant = pick({0, 1, 2}) == 0;
  spec.shared_intermediate = spec.intermediate * pick({0, 0, 1, 8});
  if (spec.weights == WeightFormat::fp8_group || pick({0, 1, 2, 3}) == 0) {
    spec.gemm_only = true;
    spec.shared_intermediate = 0;
    if (is_packed(spec)) {
      spec.weight_layout =
          packing_of(spec).is_integer() && pick({0, 1}) == 0 ? WeightLayout::wna16 : WeightLayout::marlin;
      spec.activation = Activation::none;
      spec.hidden = ceil_div(spec.hidden, 128) * 128;
    }
  }
  if (pick({0, 1, 2, 3}) == 0) {
    spec.layout = Layout::batched;
    spec.top_k = 1;
    spec.shared_intermediate = 0;
  }
  return spec;
}

TEST(Choice, EverySpecHasALegalDefaultOnEveryTargetAndItsConfigsSurviveAsText) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int trial = 0; trial < 150; ++trial) {
    const Spec spec = random_spec(random);
    for (const Target target : {Target{80}, Target{86}, Target{90}, Target{90, true}, Target{100}, Target{120}}) {
      for (const int tokens : token_ranges(max_plan_tokens)) {
        const std::vector<Config> configs = candidate_configs(spec, target, tokens);
        ASSERT_FALSE(configs.empty()) << "trial " << trial << " on " << target.arch() << " at " << tokens;
        ASSERT_EQ(default_config(spec, target, tokens), configs.front());
        ASSERT_EQ(parse_config(to_string(configs.back())), configs.back());
      }
    }
  }
}

TEST(Choice, EachRegimeHasItsOwnFamily) {
  EXPECT_EQ(default_config(qwen, {90}, 1).family, Family::few);
  EXPECT_EQ(default_config(qwen, {80}, 256).family, Family::stream);
  EXPECT_EQ(default_config(qwen, {90}, 16384).family, Family::wgmma);
}

TEST(Choice, WeightOnlyLayersNeverQuantizeActivations) {
  Spec spec = qwen;
  spec.weights = WeightFormat::fp8_channel;
  EXPECT_TRUE(quantizes_activations(spec, default_config(spec, {90}, 4096)));
  spec.weight_only = true;
  for (const int tokens : token_ranges(16384)) {
    for (const Config& config : candidate_configs(spec, {90}, tokens))
      EXPECT_FALSE(quantizes_activations(spec, config));
  }
}

TEST(Choice, CallsWithFewActivationsKeep16Bits) {
  constexpr Spec narrow{
      .experts = 8, .top_k = 2, .hidden = 336, .intermediate = 240, .weights = WeightFormat::fp8_block};
  for (const int tokens : token_ranges(256)) {
    EXPECT_EQ(quantizes_activations(narrow, default_config(narrow, {90}, tokens)), tokens > 32) << tokens;
    for (const Config& config : candidate_configs(narrow, {90}, tokens)) {
      EXPECT_TRUE(tokens > 32 || !quantizes_activations(narrow, config)) << to_string(config);
    }
  }
}

TEST(Spec, AValueThatWouldBeIgnoredIsRefused) {
  Spec spec = qwen;
  spec.activation_limit = 10;
  EXPECT_THAT([&] { check_spec(spec); }, ThrowsMessage<Failure>(HasSubstr("swiglu does not clamp")));
  spec.activation = Activation::swiglu_clamp;
  spec.group_size = 64;
  EXPECT_THAT([&] { check_spec(spec); }, ThrowsMessage<Failure>(HasSubstr("group_size")));
}

TEST(Config, OtherTextIsNotAConfig) {
  for (const char* text : {"", "few", "fast:t1:16x128s2w8:16x128s3w8", "few:t1:16x128s2w8",
                           "few:t01:16x128s2w8:16x128s3w8", "few:t1:16x128s2w8:16x128s3w8:x",
                           "wgmma:t64:256x64s4w8:256x64s4w8:pair:copy", "few:t99999999999:16x128s2w8:16x128s3w8"}) {
    EXPECT_EQ(parse_config(text), std::nullopt) << text;
  }
}

TEST(Config, AnIllegalOneIsRefusedWithItsReason) {
  const Config large = default_config(qwen, {90}, 16384);
  EXPECT_THAT([&] { return generate(qwen, {80}, large, 16384); },
              ThrowsMessage<Failure>(HasSubstr("sm_80 has no wgmma")));
  const Config deep = parse_config("stream:t128:256x64s3w8:256x64s3w8").value_or(Config{});
  EXPECT_THAT([&] { return generate(qwen, {86}, deep, 16384); }, ThrowsMessage<Failure>(HasSubstr("shared memory")));
}

TEST(Config, OnlyLargeCallsOfFp8LayersHaveCompactSlots) {
  const auto is_tried = [](const Spec& spec, int tokens) {
    return std::ranges::any_of(candidate_configs(spec, {90}, tokens), &Config::compact);
  };
  Spec spec = qwen;
  for (const WeightFormat format : {WeightFormat::native, WeightFormat::fp8_channel, WeightFormat::int8_w8a8}) {
    spec.weights = format;
    EXPECT_FALSE(is_tried(spec, 16384));
  }
  spec.weights = WeightFormat::fp8_block;
  EXPECT_TRUE(default_config(spec, {90}, 16384).compact);
  EXPECT_FALSE(is_tried(spec, 256));
  spec.batch_invariant = true;
  EXPECT_FALSE(is_tried(spec, 16384));
}

TEST(Config, Wna16PermutesAnInputThatIsSmallBesideItsWeights) {
  Spec spec{.experts = 8,
            .top_k = 1,
            .hidden = 14336,
            .intermediate = 4096,
            .weights = WeightFormat::int4,
            .activation = Activation::none,
            .gemm_only = true,
            .weight_layout = WeightLayout::wna16};
  EXPECT_TRUE(default_config(spec, {90}, 128).copies_input);
  EXPECT_FALSE(default_config(spec, {90}, 8192).copies_input);
  spec.batch_invariant = true;
  EXPECT_FALSE(std::ranges::any_of(candidate_configs(spec, {90}, 128), &Config::copies_input));
}

TEST(Config, EveryFlagIsReadBack) {
  const Tile tile{256, 128, 4, 8};
  for (int flags = 0; flags < 8; ++flags) {
    const Config config{Family::wgmma, 128, tile, tile, (flags & 1) != 0, (flags & 2) != 0, (flags & 4) != 0};
    EXPECT_EQ(parse_config(to_string(config)), config);
  }
}

TEST(Schedule, NoMultiprocessorHasRoomForMoreThanItsShareOfDownBlocks) {
  const auto down_launch = [](const Target& target, int multiprocessors) {
    device::Args args{};
    args.tokens = 1;
    const Program program = generate(qwen, target, default_config(qwen, target, 1), 1);
    return schedule(program, args, nullptr, multiprocessors).launches[1];
  };
  for (const auto& [multiprocessors, blocks, share] : {std::array{132, 132, 1}, {114, 128, 2}, {60, 128, 3}}) {
    const Launch launch = down_launch({90}, multiprocessors);
    EXPECT_EQ(launch.blocks, blocks);
    EXPECT_EQ(228 * 1024 / (ceil_div(launch.least_shared_bytes, 128) * 128 + 1024), share);
  }
  EXPECT_EQ(down_launch({80}, 132).least_shared_bytes, 0);
}

TEST(Workspace, IsNoLargerThanTheSlotBuffersPlusIndices) {
  for (const Spec& spec : {qwen, Spec{8, 2, 4096, 14336}, Spec{2048, 32, 8, 8}}) {
    std::size_t before = 0;
    for (const int tokens : {0, 1, 7, 300, 16384}) {
      const std::size_t slots = std::size_t{1} * tokens * spec.top_k;
      const std::size_t bytes = workspace_bytes(spec, tokens);
      EXPECT_LE(bytes, slots * (2 * (spec.hidden + spec.intermediate) + 25) + (2 << 20));
      EXPECT_GE(bytes, before);
      before = bytes;
    }
  }
}

}  // namespace
}  // namespace moejit::codegen
