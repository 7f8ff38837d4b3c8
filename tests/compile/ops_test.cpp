// The kernels of the ops and of importing compile for the oldest and the newest GPUs, and keep to registers.
#include <gmock/gmock.h>

#include "importing/format.hpp"
#include "ops/sources.hpp"
#include "tests/compile/clean_compiles.hpp"

namespace moejit::ops {
namespace {

void expect_small_and_clean(std::span<const codegen::KernelSource> kernels, const codegen::Target& target) {
  LabelledKernels by_text;
  for (const codegen::KernelSource& kernel : kernels) {
    EXPECT_LE(kernel.shared_bytes, codegen::Target{.sm = 86}.shared_bytes());
    by_text[kernel.text] = kernel;
  }
  expect_clean_compiles(by_text, target);
}

TEST(Ops, EveryKindCompilesCleanly) {
  const std::pair<int, Spec> models[] = {
      {80, {.experts = 2048, .top_k = 32, .hidden = 7, .intermediate = 7, .dtype = DType::fp16}},
      {90,
       {.experts = 256,
        .top_k = 8,
        .hidden = 7168,
        .intermediate = 2048,
        .router = Router::sigmoid_grouped,
        .groups = 8,
        .top_groups = 4}},
      {120, {.experts = 8, .top_k = 2, .hidden = 4096, .intermediate = 768, .dtype = DType::fp32}}};
  for (const auto& [sm, spec] : models) {
    for (const Kind kind : {Kind::top_k, Kind::align, Kind::expand, Kind::activation, Kind::sum}) {
      expect_small_and_clean(program_for(kind, spec, {.sm = sm}).kernels, {.sm = sm});
    }
  }
}

TEST(Ops, ALayersProgramsAreThoseOfSpecsWithOnlyTheFieldsRead) {
  std::vector<std::string> built;
  const Spec layer{.experts = 64, .top_k = 6, .hidden = 2048, .intermediate = 512, .weights = WeightFormat::int4};
  for (const codegen::Program& program : programs_for_layer(layer, {})) built.push_back(program.kernels[0].text);
  const std::pair<Kind, Spec> wanted[] = {{Kind::top_k, {.experts = 64, .top_k = 6, .renormalize = false}},
                                          {Kind::align, {.experts = 64, .expert_map = true}},
                                          {Kind::token_index, {.experts = 64}},
                                          {Kind::expand, {.top_k = 6, .hidden = 2048}},
                                          {Kind::activation, {.intermediate = 512}},
                                          {Kind::sum, {.top_k = 6, .hidden = 2048}}};
  for (const auto& [kind, spec] : wanted)
    EXPECT_THAT(built, testing::Contains(program_for(kind, spec, {}).kernels[0].text));
}

TEST(Import, NvrtcFoldsTheBitPlacesIntoConstants) {
  using importing::Checkpoint;
  const std::pair<Spec, Checkpoint> formats[] = {
      {{.weights = WeightFormat::int8, .zero_points = true, .act_order = true}, Checkpoint::gptq},
      {{.weights = WeightFormat::nvfp4}, Checkpoint::compressed_tensors},
      {{.weights = WeightFormat::fp8_block}, Checkpoint::fp8_block}};
  for (const auto& [spec, checkpoint] : formats)
    expect_small_and_clean(importing::kernel_sources(spec, checkpoint), {.sm = 80});
}

}  // namespace
}  // namespace moejit::ops
