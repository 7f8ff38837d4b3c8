// Cases too large or too long for the simulator. Their tensors are made on the GPU.
#include <gtest/gtest.h>

#include <numeric>

#include "tests/gpu/gpu.hpp"
#include "tuning/check.hpp"

namespace moejit::gpu {
namespace {

using cases::Layer;

constexpr int repeats = 100;

/// The checker's sample of rows has the first and the last in it.
void check_sampled(const Layer& layer, tuning::Problem& problem, const std::vector<int>& token_counts) {
  const tuning::Checker checker(problem, token_counts, tuning::quick_check);
  const runtime::LoadedProgram loaded = load(layer.program);
  for (const int tokens : token_counts) {
    EXPECT_EQ(checker.check(tokens, tuning::launch_of(loaded), layer.tolerance()).fault, "") << tokens << " tokens";
  }
}

auto check_at(const std::vector<int>& token_counts, int block_rows = 0) {
  return [token_counts, block_rows](const Layer& layer) {
    std::vector<int> served = token_counts;
    for (int& tokens : served) tokens = std::min(tokens, layer.max_tokens);
    const tuning::Probe probe(device(), compiler());
    tuning::Problem problem(probe, layer.program.spec,
                            {.max_tokens = layer.max_tokens, .residual = true, .block_rows = block_rows});
    check_sampled(layer, problem, served);
  };
}

void check_far_experts(const Layer& layer) {
  const tuning::Probe probe(device(), compiler());
  tuning::Problem problem(probe, layer.program.spec, {.supplied_routing = true});
  const device::Table ids = problem.calls(1).front().ids;
  cases::Tensor far(ids.type, 1, 4);
  far.set_row(0, {0, 127, 128, 256});
  probe.stream().copy(ids.data, far.bytes.data(), far.bytes.size());
  check_sampled(layer, problem, {1});
}

void check_every_token_count(const std::vector<Layer>& layers) {
  const tuning::Probe probe(device(), compiler());
  tuning::Problem problem(probe, layers.back().program.spec, {.max_tokens = layers.back().max_tokens});
  int first = 1;
  for (const Layer& layer : layers) {
    std::vector<int> token_counts(layer.max_tokens + 1 - first);
    std::iota(token_counts.begin(), token_counts.end(), first);
    check_sampled(layer, problem, token_counts);
    first = layer.max_tokens + 1;
  }
}

std::vector<Layer> repeated_layers(const codegen::Target& target) {
  std::vector<Layer> layers;
  using enum WeightFormat;
  for (const auto& [top_k, format] : {std::pair{8, native}, {1, native}, {8, fp8_block}, {8, int4}}) {
    for (const cases::Kernels& kernels : cases::each_family) {
      if (kernels.family == codegen::Family::wgmma && !target.has_wgmma()) continue;
      const Spec spec{.experts = 64, .top_k = top_k, .hidden = 128, .intermediate = 1024, .weights = format};
      layers.push_back(cases::make_layer(spec, target, kernels, 64));
    }
  }
  return layers;
}

void check_repeatable_bits(const std::vector<Layer>& layers) {
  const tuning::Probe probe(device(), compiler());
  std::string all_outputs;
  for (const Layer& layer : layers) {
    tuning::Problem problem(probe, layer.program.spec, {.max_tokens = layer.max_tokens});
    const device::Args args = problem.calls(layer.max_tokens).front();
    const runtime::LoadedProgram loaded = load(layer.program);
    std::set<std::string> outputs;
    for (int run = 0; run < repeats; ++run) {
      std::string output(sizeof(device::u16) * args.tokens * args.output.stride, 0);
      probe.stream().fill(args.output.data, run, output.size());
      loaded.run(args, problem.workspace().data(), probe.stream().get());
      probe.stream().copy(output.data(), args.output.data, output.size());
      outputs.insert(output);
    }
    EXPECT_EQ(outputs.size(), 1U) << codegen::to_string(layer.program.config);
    all_outputs += *outputs.begin();
  }

  // This style starts the program afresh, and that process runs the test up to here for itself.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const std::string digest = fmt::format("digest {:016x}", std::hash<std::string>{}(all_outputs));
  EXPECT_EXIT((std::fputs(digest.c_str(), stderr), std::_Exit(0)), testing::ExitedWithCode(0), digest);
}

/// These also show that the tuner's random tensors are right in every weight layout.
void add_large_gemms(cases::Table& table) {
  using enum WeightFormat;
  Spec spec{
      .experts = 16, .top_k = 8, .hidden = 64, .intermediate = 7168, .activation = Activation::none, .gemm_only = true};
  table.add("GemmSlotsPast32Bits", spec, 74'899, cases::sorting_families, check_at({74'899}, 64));
  spec.hidden = 1024;
  spec.intermediate = 512;
  spec.local_experts = 12;
  for (const WeightFormat format : {int4, int8, mxfp4, nvfp4, fp8_group}) {
    spec.weights = format;
    spec.zero_points = format == int4;
    spec.weight_layout = format == int8 ? WeightLayout::wna16 : WeightLayout::marlin;
    table.add("GemmWide", spec, 1000, cases::sorting_families, check_at({1, 33, 1000}, 24));
  }
  spec.weights = int4;
  spec.act_order = spec.indexed_groups = true;
  table.add("GemmWideShard", spec, 1000, {cases::stream}, check_at({1, 1000}));
}

}  // namespace

void add_large_cases(cases::Table& table) {
  const std::vector sorting{cases::stream, cases::wgmma, cases::portable_stream};
  table.add("SlotsPast32Bits", {.experts = 16, .top_k = 8, .hidden = 7168, .intermediate = 64}, 74'899, sorting,
            check_at({37'450, 74'899}));
  table.add("RowsPast32Bits", {.experts = 2, .top_k = 1, .hidden = 7168, .intermediate = 64}, 599'190,
            cases::sorting_families, check_at({599'190}));
  table.add("ActivationsPast32Bits", {.experts = 8, .top_k = 8, .hidden = 64, .intermediate = 7168}, 74'899,
            cases::sorting_families, check_at({74'899}));
  using enum WeightFormat;
  table.add("SlotsPast32Bits", {.experts = 16, .top_k = 8, .hidden = 7168, .intermediate = 64, .weights = fp8_block},
            74'899, {cases::wgmma}, check_at({74'899}));
  table.add("ActivationsPast32Bits",
            {.experts = 8, .top_k = 8, .hidden = 64, .intermediate = 7168, .weights = int8_w8a8}, 74'899,
            {cases::wgmma}, check_at({74'899}));
  for (const WeightFormat format : {native, fp8_block, int8}) {
    table.add("ExpertsPast32Bits",
              {.experts = 257, .top_k = 4, .hidden = 4096, .intermediate = 2048, .weights = format}, 1,
              cases::each_family, check_far_experts);
  }
  for (const WeightFormat format : {native, fp8_block, mxfp4}) {
    table.add("Width2880", {.experts = 8, .top_k = 2, .hidden = 2880, .intermediate = 2880, .weights = format}, 257,
              format == native ? cases::each_family_and_target : cases::each_family, check_at({1, 257}));
  }
  for (const WeightFormat format : {native, fp8_block, int4}) {
    table.cases.push_back({"EveryTokenCount", cases::stream,
                           [format](const codegen::Target& target) { return cases::default_layers(target, format); },
                           check_every_token_count, format});
  }
  add_large_gemms(table);
  table.cases.push_back({"RepeatableBits", cases::stream, repeated_layers, check_repeatable_bits});
}

}  // namespace moejit::gpu
