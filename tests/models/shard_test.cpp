#include <gmock/gmock.h>

#include "tests/models/made_up_configs.hpp"

namespace moejit::models {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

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
