#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "codegen/choice.hpp"
#include "codegen/names.hpp"
#include "reference/matrix.hpp"
#include "runtime/plan.hpp"
#include "tests/scratch_folder.hpp"
#include "tuning/check.hpp"
#include "tuning/choose.hpp"
#include "tuning/tuner.hpp"

namespace moejit::tuning {
namespace {

using ::testing::HasSubstr;

constexpr Spec plain{.experts = 16, .top_k = 2, .hidden = 256, .intermediate = 128};

/// Puts a statement at the start of the last kernel of the first few candidates after the default.
codegen::Program with_planted_faults(const Spec& spec, const codegen::Target& target, const codegen::Config& config,
                                     int tokens) {
  constexpr std::array<std::string_view, 5> faults{
      "", "this does not compile;", "*reinterpret_cast<volatile int*>(8) = 1;",
      // Bounded, so that it ends by itself whatever happens to its process.
      "for (const long long start = clock64(); clock64() - start < 8'000'000'000;) {}", "return;"};
  codegen::Program program = codegen::generate(spec, target, config, tokens);
  const std::vector<codegen::Config> candidates = codegen::candidate_configs(spec, target, tokens);
  if (const std::size_t rank = std::ranges::find(candidates, config) - candidates.begin(); rank < faults.size()) {
    std::string& text = program.kernels.back().text;
    text.insert(text.rfind("{\n") + 1, faults[rank]);
  }
  return program;
}

// First, since a process that has used CUDA cannot hand it on to a child.
TEST(Tuner, SurvivesCandidatesThatDoNotCompileFaultHangOrAreWrong) {
  if (run_watched([](Watch&) { return runtime::has_gpu() ? 0 : 1; }, discard_log) != 0)
    GTEST_SKIP() << "there is no GPU";
  const ScratchFolder folder;
  const std::filesystem::path log_file = folder.path() / "log";
  runtime::Settings settings = runtime::settings_from_environment();
  settings.cache = {.writable = folder.path()};
  settings.log = [&](LogLevel, std::string_view message) { std::ofstream(log_file, std::ios::app) << message << '\n'; };
  const TunePlan plan{
      .jobs = {{"plain", {plain}, 1}}, .budget_seconds = 25, .hang_seconds = 1.5, .generate = with_planted_faults};
  const auto work = [&](Watch& watch) {
    const runtime::Device device = runtime::open_device();
    const runtime::ContextScope scope(device);
    const Json range = tune(device, settings, plan, watch).at(0).at("ranges").at(0);
    const auto candidates = codegen::candidate_configs(plain, device.target, 1);
    const bool is_planted =
        std::count(&candidates.at(1), &candidates.at(5), codegen::parse_config(range["config"].get<std::string>())) > 0;
    return range["candidates_tried"] > 5 && !is_planted ? 0 : 1;
  };
  EXPECT_EQ(run_watched(work, settings.log), 0);
  const std::string log = (std::ostringstream() << std::ifstream(log_file).rdbuf()).str();
  for (const char* reason :
       {"this does not compile", "CUDA_ERROR_ILLEGAL_ADDRESS", "had not ended after", "unwritten"}) {
    EXPECT_THAT(log, HasSubstr(reason));
  }
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "journals"));
}

struct TuningOnGpu : testing::Test {
  ScratchFolder folder;
  runtime::Device device;
  std::unique_ptr<runtime::ContextScope> scope;
  std::unique_ptr<runtime::Compiler> compiler;
  std::unique_ptr<Probe> probe;

  void SetUp() override {
    if (!runtime::has_gpu()) GTEST_SKIP() << "there is no GPU";
    device = runtime::open_device();
    scope = std::make_unique<runtime::ContextScope>(device);
    compiler = new_compiler();
    probe = std::make_unique<Probe>(device, *compiler);
  }

  [[nodiscard]] std::unique_ptr<runtime::Compiler> new_compiler() const {
    runtime::Settings settings = runtime::settings_from_environment();
    settings.cache = {.writable = folder.path()};
    settings.tune = true;
    settings.tune_seconds = 2;
    return std::make_unique<runtime::Compiler>(settings, device.target, runtime::driver().version);
  }

  [[nodiscard]] runtime::LoadedProgram load_default(const Spec& spec, int tokens) const {
    const codegen::Config config = codegen::default_config(spec, device.target, tokens);
    return load_programs(device, std::array{codegen::generate(spec, device.target, config, tokens)}, *compiler).front();
  }
};

TEST_F(TuningOnGpu, InputsAreStandardNormal) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    Spec spec = plain;
    spec.dtype = dtype;
    Problem problem(*probe, spec, {.max_tokens = 1024});
    const auto values = reference::read_floats(problem.calls(1024)[0].input.data, 1024 * 256, dtype, probe->fetch());
    const auto moment = [&](int power) {
      double sum = 0;
      for (const double value : values) sum += std::pow(value, power);
      return sum / static_cast<double>(values.size());
    };
    EXPECT_NEAR(moment(1), 0, 0.01);
    EXPECT_NEAR(moment(2), 1, 0.02);
    EXPECT_NEAR(moment(4), 3, 0.1);
  }
}

TEST_F(TuningOnGpu, TheCheckCatchesAWrongRowAnUnwrittenValueAndAnOverrun) {
  constexpr int tokens = 300;
  Problem problem(*probe, plain, {.max_tokens = tokens});
  const Checker checker(problem, std::array{tokens}, /*multiplications=*/0);
  const runtime::LoadedProgram program = load_default(plain, tokens);
  const auto fault_after_filling = [&](int row, unsigned char byte, std::size_t bytes) {
    const auto launch = [&](const device::Args& args, void* workspace, CUstream stream) {
      program.run(args, workspace, stream);
      probe->stream().fill(args.output.data + row * args.output.stride, byte, bytes);
    };
    return checker.check(tokens, launch).fault;
  };
  EXPECT_EQ(fault_after_filling(0, 0, 0), "");
  EXPECT_THAT(fault_after_filling(299, 0, 32), HasSubstr("row 299 has relative error"));
  EXPECT_THAT(fault_after_filling(77, poison, 2), HasSubstr("row 77 has 1 of 256 values unwritten"));
  EXPECT_THAT(fault_after_filling(300, 0, 2), HasSubstr("row 300 was written"));
}

TEST_F(TuningOnGpu, ProblemsHaveTheTensorsOfEveryFeature) {
  std::vector<Spec> specs(6, plain);
  specs[0].router = Router::sigmoid_grouped;
  specs[0].groups = 4;
  specs[0].top_groups = 2;
  specs[0].shared_intermediate = 192;
  specs[0].shared_gate = true;
  specs[1].router = Router::gemma4;
  specs[1].gate_up_bias = specs[1].down_bias = specs[1].interleaved = specs[1].transposed = true;
  specs[2].hash_routing = specs[2].expert_map = true;
  specs[2].local_experts = 5;
  specs[3].activation = Activation::relu2;
  specs[3].dtype = DType::fp16;
  specs[4].layout = Layout::sorted;
  specs[5].layout = Layout::batched;
  specs[4].top_k = specs[5].top_k = 1;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    const bool extras = i >= 3;
    Problem problem(
        *probe, specs[i],
        {.max_tokens = 200, .timed = true, .skewed = !extras, .supplied_routing = extras, .residual = extras});
    const runtime::LoadedProgram program = load_default(specs[i], 200);
    const Checker checker(problem, std::array{33, 200});
    for (const int tokens : {33, 200}) EXPECT_EQ(checker.check(tokens, launch_of(program)).fault, "") << "spec " << i;
  }
}

std::vector<Spec> quantised_specs() {
  using enum WeightFormat;
  std::vector<Spec> specs{{.weights = fp8_tensor, .static_scales = true},
                          {.weights = fp8_channel, .shared_intermediate = 144},
                          {.weights = fp8_block, .quantized_input = true},
                          {.weights = int8_w8a8, .smoothing = true},
                          {.weights = int8, .group_size = 0, .zero_points = true, .scale_dtype = DType::fp16},
                          {.weights = int4, .group_size = 32, .zero_points = true, .act_order = true},
                          {.weights = int4},
                          {.weights = mxfp4},
                          {.weights = nvfp4, .shared_intermediate = 72}};
  for (Spec& spec : specs) {
    std::tie(spec.experts, spec.top_k, spec.hidden) = std::tuple(8, 2, 528);
    spec.intermediate = codegen::is_packed(spec) ? 136 : 144;
  }
  return specs;
}

TEST_F(TuningOnGpu, ProblemsOfEveryFormatHaveRowsOfAboutUnitLengthAndPassTheCheck) {
  for (const Spec& spec : quantised_specs()) {
    SCOPED_TRACE(codegen::weights_name(spec));
    Problem problem(*probe, spec, {.max_tokens = 1024, .timed = true});
    const device::Args last = problem.calls(1).back();
    const reference::Weights down{spec, codegen::down_matrix(spec, spec.intermediate), last.down, last.scales.down};
    double squares = 0;
    for (const auto& row : reference::dequantized_rows(down, probe->fetch())) {
      for (const double weight : row) squares += weight * weight;
    }
    EXPECT_NEAR(std::sqrt(squares / spec.hidden), 1, 0.65);

    const runtime::LoadedProgram program = load_default(spec, 1024);
    const Checker checker(problem, std::array{1024}, quick_check);
    EXPECT_EQ(checker.check(1024, launch_of(program), tolerance_of(spec, program.program().config)).fault, "");
  }
}

TEST_F(TuningOnGpu, RoutingIsDrawnToMatchADistinctExpertCount) {
  Problem problem(*probe, plain, {.max_tokens = 8, .timed = true});
  for (const double wanted : {10.3, 10.7}) {
    problem.match_distinct_experts(8, wanted);
    EXPECT_NEAR(problem.distinct_experts(8), wanted, 0.01 * wanted);
  }
}

TEST_F(TuningOnGpu, ASecondUseSearchesAndCompilesNothing) {
  const Choices first = choose_configs(device, *compiler, plain, 64);
  EXPECT_EQ(first.searched, std::ssize(first.records));
  const runtime::Plan plan(device, *compiler, plain, 64, first.configs);

  const auto later = new_compiler();
  const Choices second = choose_configs(device, *later, plain, 64);
  const runtime::Plan again(device, *later, plain, 64, second.configs);
  EXPECT_EQ(second.configs, first.configs);
  EXPECT_EQ(second.searched, 0);
  EXPECT_EQ(later->counts().compiled, 0);
}

}  // namespace
}  // namespace moejit::tuning
