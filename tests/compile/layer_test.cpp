// What can be known of each architecture's kernels without that GPU.
#include <gmock/gmock.h>

#include <map>
#include <set>

#include "codegen/choice.hpp"
#include "codegen/spec.hpp"
#include "runtime/plan.hpp"
#include "tests/compile/clean_compiles.hpp"

namespace moejit {
namespace {

using testing::HasSubstr;

constexpr int max_tokens = 16384;

constexpr Spec many_small_experts{.experts = 256, .top_k = 8, .hidden = 2048, .intermediate = 512};
constexpr Spec few_large_experts{.experts = 8, .top_k = 2, .hidden = 4096, .intermediate = 14336};
constexpr Spec most_features{.experts = 384,
                             .top_k = 8,
                             .hidden = 2880,
                             .intermediate = 2880,
                             .dtype = DType::fp16,
                             .router = Router::sigmoid_grouped,
                             .groups = 8,
                             .top_groups = 4,
                             .activation = Activation::swiglu_oai,
                             .interleaved = true,
                             .transposed = true,
                             .gate_up_bias = true,
                             .down_bias = true,
                             .shared_intermediate = 4096,
                             .shared_gate = true,
                             .local_experts = 48,
                             .expert_map = true};
/// At 32 tokens two of its wgmma blocks share an SM.
constexpr Spec with_few_registers{
    .experts = 256, .top_k = 8, .hidden = 2048, .intermediate = 512, .weights = WeightFormat::int4};
constexpr Spec at_the_limits{
    .experts = 2048, .top_k = 32, .hidden = 16384, .intermediate = 8, .shared_intermediate = 256};

std::vector<codegen::Program> default_plan(const Spec& spec, const codegen::Target& target) {
  return runtime::generate_ranges(spec, target, max_tokens, runtime::default_configs(spec, target, max_tokens));
}

/// With the options that cost the most registers and shared memory.
Spec quantized(WeightFormat format) {
  Spec spec{.experts = 128, .top_k = 8, .hidden = 2880, .intermediate = 1536, .weights = format, .gate_up_bias = true};
  spec.zero_points = codegen::packing_of(spec).is_integer();
  if (spec.zero_points) spec.group_size = 32;
  spec.scale_dtype = DType::fp16;
  spec.static_scales = format == WeightFormat::fp8_tensor;
  spec.smoothing = format == WeightFormat::int8_w8a8;
  return spec;
}

std::vector<Spec> quantized_specs() {
  std::vector<Spec> specs;
  for (std::size_t i = 1; i <= static_cast<std::size_t>(WeightFormat::nvfp4); ++i)
    specs.push_back(quantized(static_cast<WeightFormat>(i)));
  return specs;
}

TEST(Features, EveryRouterActivationAndLayoutCompilesCleanly) {
  const codegen::Target target;
  LabelledKernels kernels;
  // The first few-token kernel both routes and activates.
  constexpr auto activations = static_cast<std::size_t>(Activation::none);
  for (std::size_t i = 0; i < std::max(codegen::names<Router>.size(), activations); ++i) {
    Spec spec = few_large_experts;
    spec.top_k = 1;
    spec.router = static_cast<Router>(i % codegen::names<Router>.size());
    spec.activation = static_cast<Activation>(i % activations);
    spec.hash_routing = spec.router == Router::sqrtsoftplus;
    kernels[fmt::format("{} with {}", codegen::name_of(spec.router), codegen::name_of(spec.activation))] =
        default_plan(spec, target).front().kernels.front();
  }
  for (const Layout layout : {Layout::sorted, Layout::batched}) {
    const Spec spec{.experts = 32, .top_k = 1, .hidden = 7168, .intermediate = 2048, .layout = layout};
    const codegen::Program largest = default_plan(spec, target).back();
    for (const codegen::KernelSource& kernel : largest.kernels) {
      kernels[fmt::format("{} for the {} layout", kernel.name, codegen::name_of(layout))] = kernel;
    }
  }
  expect_clean_compiles(kernels, target);
}

TEST(Features, GemmsOnOtherLibrariesLayoutsCompileCleanly) {
  const codegen::Target target;
  LabelledKernels kernels;
  for (const WeightLayout layout : {WeightLayout::marlin, WeightLayout::wna16}) {
    const Spec spec{.experts = 128,
                    .top_k = 8,
                    .hidden = 2880,
                    .intermediate = 1472,
                    .weights = WeightFormat::int4,
                    .activation = Activation::none,
                    .group_size = 32,
                    .zero_points = true,
                    .gemm_only = true,
                    .weight_layout = layout};
    const std::vector<codegen::Program> plan = default_plan(spec, target);
    for (const codegen::Program& program : {plan.front(), plan.back()}) {
      kernels[fmt::format("{} for {}", to_string(program.config), codegen::name_of(layout))] = program.kernels.back();
    }
    const Spec deep{.experts = 8,
                    .top_k = 1,
                    .hidden = 14336,
                    .intermediate = 4096,
                    .weights = WeightFormat::int4,
                    .activation = Activation::none,
                    .gemm_only = true,
                    .weight_layout = layout};
    kernels[fmt::format("the narrowest wgmma tile for {}", codegen::name_of(layout))] =
        codegen::generate(deep, target, codegen::default_config(deep, target, 32), 32).kernels.back();
  }
  expect_clean_compiles(kernels, target);
}

TEST(Features, SumsOfManySlotsCompileCleanly) {
  for (const bool portable : {false, true}) {
    const codegen::Target target = codegen::parse_target("sm_90a", portable);
    LabelledKernels kernels;
    for (const int top_k : {12, 22, 32}) {
      Spec spec = with_few_registers;
      spec.top_k = top_k;
      kernels[fmt::format("top-{}", top_k)] = default_plan(spec, target).at(5).kernels.back();
    }
    expect_clean_compiles(kernels, target);
  }
}

TEST(Features, CompactSlotsCompileCleanly) {
  const codegen::Target target;
  const Spec spec{.experts = 256, .top_k = 8, .hidden = 7168, .intermediate = 256, .weights = WeightFormat::fp8_block};
  codegen::Config config = codegen::default_config(spec, target, max_tokens);
  config.compact = true;
  expect_clean_compiles({{"compact", codegen::generate(spec, target, config, max_tokens).kernels.back()}}, target);
}

TEST(Features, ImpossibleGroupsAndRangesAreRefusedByName) {
  const auto expect_refused = [](int experts, int top_k, int groups, int first_expert, const char* reason) {
    const Spec spec{.experts = experts,
                    .top_k = top_k,
                    .hidden = 128,
                    .intermediate = 128,
                    .router = Router::sigmoid_grouped,
                    .groups = groups,
                    .local_experts = 4,
                    .first_expert = first_expert};
    EXPECT_THAT([&] { default_plan(spec, {}); }, testing::ThrowsMessage<Failure>(HasSubstr(reason)));
  };
  expect_refused(8, 1, 8, 0, "groups is 8");
  expect_refused(10, 2, 4, 0, "groups is 4");
  expect_refused(8, 3, 4, 0, "top_k is 3");
  expect_refused(8, 2, 1, 6, "first_expert is 6");
}

class Architecture : public testing::TestWithParam<const char*> {
 protected:
  const codegen::Target target = codegen::parse_target(GetParam(), false);
};

TEST_P(Architecture, DefaultPlansFitSharedMemory) {
  // The CUDA Programming Guide's limits for one block.
  const std::map<int, int> kilobytes{{80, 163}, {86, 99}, {89, 99}, {90, 227}, {100, 227}, {120, 99}};
  std::vector<Spec> specs = quantized_specs();
  specs.insert(specs.end(), {many_small_experts, few_large_experts, most_features, at_the_limits});
  for (const Spec& spec : specs) {
    for (const codegen::Program& program : default_plan(spec, target)) {
      for (const codegen::KernelSource& kernel : program.kernels) {
        EXPECT_LE(kernel.shared_bytes, kilobytes.at(target.sm) * 1024) << codegen::to_string(program.config);
      }
    }
  }
}

TEST_P(Architecture, EveryKindOfKernelCompilesCleanly) {
  // Of each kind, the kernel for the most tokens: it has the largest tile.
  LabelledKernels kernels;
  std::set<codegen::Step> steps;
  for (const Spec& spec : {many_small_experts, most_features}) {
    for (const codegen::Program& program : default_plan(spec, target)) {
      for (const codegen::KernelSource& kernel : program.kernels) {
        kernels[fmt::format("{} for {} experts", kernel.name, spec.experts)] = kernel;
        steps.insert(kernel.step);
      }
    }
  }
  // Some kinds are used only when tuning picks them.
  for (const int tokens : codegen::token_ranges(max_tokens)) {
    for (const codegen::Config& config : codegen::candidate_configs(many_small_experts, target, tokens)) {
      const codegen::Program program = codegen::generate(many_small_experts, target, config, tokens);
      for (const codegen::KernelSource& kernel : program.kernels) {
        if (steps.insert(kernel.step).second) kernels[kernel.name] = kernel;
      }
    }
  }
  // Only wgmma wants a copy of 16-bit weights' input.
  EXPECT_EQ(std::ssize(steps), static_cast<int>(codegen::Step::sum) + (target.has_wgmma() ? 1 : -1));
  expect_clean_compiles(kernels, target);
}

TEST_P(Architecture, QuantizedKernelsCompileCleanly) {
  const std::map<int, WeightFormat> one_format{
      {86, WeightFormat::int4}, {89, WeightFormat::fp8_block}, {100, WeightFormat::mxfp4}, {120, WeightFormat::nvfp4}};
  LabelledKernels kernels;
  for (const Spec& spec :
       one_format.contains(target.sm) ? std::vector{quantized(one_format.at(target.sm))} : quantized_specs()) {
    for (const codegen::Program& program : default_plan(spec, target)) {
      for (const codegen::KernelSource& kernel : program.kernels) {
        using enum codegen::Step;
        if (kernel.step == route || kernel.step == sort || kernel.step == route_and_sort || kernel.step == sum)
          continue;
        kernels[fmt::format("{} for {}", kernel.name, codegen::name_of(spec.weights))] = kernel;
      }
    }
  }
  expect_clean_compiles(kernels, target);
}

INSTANTIATE_TEST_SUITE_P(Each, Architecture, testing::Values("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace moejit
