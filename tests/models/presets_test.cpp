#include <gmock/gmock.h>

#include "tests/models/made_up_configs.hpp"

namespace moejit::models {
namespace {

using testing::HasSubstr;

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

}  // namespace
}  // namespace moejit::models
