// The shared library, as an engine calls it, over the stand-in driver and compiler.
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "codegen/choice.hpp"
#include "codegen/names.hpp"
#include "moejit/import.hpp"
#include "moejit/ops.hpp"
#include "runtime/cores.hpp"
#include "tests/cache/disk.hpp"
#include "tests/runtime/described.hpp"
#include "tests/runtime/stand_in.hpp"
#include "tuning/tuner.hpp"

namespace {
thread_local std::size_t allocations = 0;
}

// Counts the library's allocations too. The sanitizers' own operators, which pair only with each other, are left alone.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
#endif

namespace moejit {
namespace {

using stand_in::state;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr Spec large_spec{.experts = 256, .top_k = 8, .hidden = 2048, .intermediate = 512};

CUcontext current_context() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  return context;
}

class ApiTest : public testing::Test {
 protected:
  ApiTest() { state() = {}; }

  void TearDown() override {
    for (CUcontext popped = nullptr; current_context() != nullptr;) cuCtxPopCurrent(&popped);
    EXPECT_EQ(state().live_modules, 0);
    EXPECT_EQ(state().live_allocations, 0);
    EXPECT_EQ(state().primary_references, 0);
  }

  ScratchFolder scratch;
  std::vector<std::string> warnings;
  Options options{.max_tokens = 64,
                  .tune = false,
                  .no_compile = false,
                  .cache_dir = scratch.path(),
                  .cache_path = "",
                  .nvrtc = stand_in::library_path(),
                  .log = [this](moejit_log_level level, std::string_view message) {
                    if (level == MOEJIT_LOG_WARNING) warnings.emplace_back(message);
                  }};
};

TEST(CSpec, HasEveryFieldOfTheSpecAndItsDefaults) {
  EXPECT_EQ(detail::convert_spec(large_spec, moejit_default_spec()), Spec{});
  Spec changed;
  std::size_t fields = 0;
  codegen::for_each_field(changed, [&]<class T>(std::string_view /*name*/, T& field) {
    ++fields;
    field = static_cast<T>(std::is_same_v<T, bool> ? field == T{} : 100 + fields);
  });
  EXPECT_EQ(detail::convert_spec(Spec{}, detail::convert_spec(moejit_default_spec(), changed)), changed);
  EXPECT_EQ(sizeof(moejit_spec), 4 * (1 + fields));
}

TEST_F(ApiTest, SecondUseNeedsNoCompilerAndLoadsEachKernelOnce) {
  const Stats cold = Plan(small_spec, options).stats();
  EXPECT_GT(cold.compiled, 0);
  EXPECT_EQ(cold.cached, 0);
  options.nvrtc = scratch.path() / "absent.so";
  const Plan plan(small_spec, options);
  EXPECT_EQ(plan.stats().compiled, 0);
  EXPECT_EQ(plan.stats().cached, cold.compiled);
  EXPECT_EQ(state().live_modules, cold.compiled);
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(ApiTest, RunningEveryTokenCountOnlyLaunches) {
  options.max_tokens = 16384;
  const Plan plan(large_spec, options);
  std::filesystem::remove_all(scratch.path());
  const stand_in::State before = state();
  const std::size_t allocations_before = allocations;
  for (int tokens = 0; tokens <= options.max_tokens; ++tokens) {
    const int launches = state().launches;
    Args args = plain_call(large_spec, tokens);
    args.workspace_bytes = plan.workspace_bytes(tokens);
    plan.run(args, CU_STREAM_PER_THREAD);
    ASSERT_EQ(state().launches > launches, tokens > 0) << tokens;
    ASSERT_LE(args.workspace_bytes, plan.workspace_bytes());
  }
  EXPECT_EQ(allocations, allocations_before);
  EXPECT_EQ(state().compiles, before.compiles);
  EXPECT_EQ(state().loaded_images.size(), before.loaded_images.size());
  EXPECT_FALSE(std::filesystem::exists(scratch.path()));
  EXPECT_GT(state().tensor_maps, 0);
  EXPECT_TRUE(state().last_launch.dependent);
  EXPECT_EQ(state().last_launch.stream, CU_STREAM_PER_THREAD);
  EXPECT_NE(plan.config(1), plan.config(16384));
}

TEST_F(ApiTest, OlderGpusAndPortablePlansUseNothingOfHoppers) {
  options.max_tokens = 4096;
  for (const int sm : {86, 90}) {
    state().sm = sm;
    options.portable = sm == 90;
    Plan(large_spec, options).run(plain_call(large_spec, 4096), nullptr);
    EXPECT_FALSE(state().last_launch.dependent);
  }
  EXPECT_EQ(state().tensor_maps, 0);
  state().sm = 75;
  EXPECT_THAT([&] { Plan(small_spec, options); }, fails_with("sm_75", "sm_80"));
}

TEST_F(ApiTest, TheDriverNeverSeesADamagedEntry) {
  const int kernels = Plan(small_spec, options).stats().compiled;
  const std::multiset right(state().loaded_images.begin(), state().loaded_images.end());
  const auto files = files_under(scratch.path());
  const std::string whole = contents_of(files.at(0));
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 4;
  for (const std::string& damaged :
       {std::string(), whole.substr(0, whole.size() / 2), flipped, contents_of(files.at(1))}) {
    overwrite(files[0], damaged);
    state().loaded_images.clear();
    const Stats stats = Plan(small_spec, options).stats();
    EXPECT_EQ(stats.compiled, 1);
    EXPECT_EQ(stats.cached, kernels - 1);
    EXPECT_EQ(std::multiset(state().loaded_images.begin(), state().loaded_images.end()), right);
    EXPECT_EQ(contents_of(files[0]), whole);
  }
}

TEST_F(ApiTest, ThreadsMakeAndSharePlans) {
  const Plan shared(small_spec, options);
  shared.run(plain_call(small_spec, 33), nullptr);
  const int launches_per_call = std::exchange(state().launches, 0);
  Spec other = small_spec;
  other.dtype = DType::fp16;
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      EXPECT_GT(Plan(other, options).workspace_bytes(), 0U);
      for (int round = 0; round < 100; ++round) shared.run(plain_call(small_spec, 33), nullptr);
    });
  }
  threads = {};
  EXPECT_EQ(state().launches, 400 * launches_per_call);
}

TEST_F(ApiTest, RunsOnItsOwnGpuAndRestoresTheCurrentOne) {
  CUctx_st callers{.gpu = 0, .multiprocessors = 132};
  cuCtxPushCurrent(&callers);
  options.max_tokens = 4096;
  for (const int gpu : {0, 1}) {
    options.device = gpu;
    const Plan plan(large_spec, options);
    EXPECT_EQ(current_context(), &callers);
    plan.run(plain_call(large_spec, 4096, gpu), nullptr);
    EXPECT_EQ(state().last_launch.context->gpu, gpu);
    EXPECT_EQ(state().last_launch.context == &callers, gpu == 0);
    EXPECT_EQ(current_context(), &callers);
    EXPECT_THAT([&] { plan.run(plain_call(large_spec, 4, 1 - gpu), nullptr); }, fails_with("plan is for GPU"));
  }
  options.device = 2;
  EXPECT_THAT([&] { Plan(small_spec, options); }, fails_with("device is 2", "2 GPUs"));
}

TEST_F(ApiTest, SizesGridsForTheContextsMultiprocessors) {
  options.max_tokens = 16384;
  CUctx_st green{.gpu = 1, .multiprocessors = 0};
  const auto blocks_with = [&](unsigned multiprocessors) {
    green.multiprocessors = multiprocessors;
    cuCtxPushCurrent(&green);
    state().blocks = 0;
    Plan(large_spec, options).run(plain_call(large_spec, 16384, 1), nullptr);
    return state().blocks;
  };
  EXPECT_LT(blocks_with(8), blocks_with(132));
}

TEST_F(ApiTest, APlanMadeAndDestroyedDuringACaptureLeavesItValid) {
  state().capturing = true;
  options.tune = true;
  Plan(small_spec, options).run(plain_call(small_spec, 4), nullptr);
  EXPECT_GT(state().launches, 0);
  EXPECT_FALSE(state().capture_spoiled);
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  cuThreadExchangeStreamCaptureMode(&mode);
  EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

TEST_F(ApiTest, ASearchThatCannotRunLeavesTheDefaults) {
  const std::string untuned = Plan(small_spec, options).config(4);
  options.tune = true;
  const Plan plan(small_spec, options);
  EXPECT_EQ(plan.stats().tuned, 0);
  EXPECT_EQ(plan.config(4), untuned);
  EXPECT_EQ(warnings.size(), 1U);
}

TEST_F(ApiTest, ACacheBuiltWithoutAGpuServesAPlanThatMayNotCompile) {
  const Stats built = build_cache(small_spec, "sm_90a", options);
  EXPECT_THAT(state().loaded_images, IsEmpty());
  options.cache_path = std::exchange(options.cache_dir, "");
  options.no_compile = options.tune = true;
  EXPECT_EQ(Plan(small_spec, options).stats().cached, built.compiled);
  EXPECT_THAT(warnings, IsEmpty());
  options.no_compile = false;
  EXPECT_THAT([&] { build_cache(small_spec, "sm_80", options); }, fails_with("not stored", "no writable cache"));
}

TEST_F(ApiTest, ABuildStopsAtTheFirstKernelThatTheCacheRefuses) {
  overwrite(scratch.path() / "entries", "");
  options.max_tokens = 16384;
  EXPECT_THAT([&] { build_cache(large_spec, "sm_90a", options); }, fails_with("not stored", "cannot write"));
  EXPECT_LE(state().compiles, runtime::usable_cores());
}

TEST_F(ApiTest, AResumedTuneSkipsAFinishedLayerAndTriesAFailedOneAgain) {
  state().allocates = true;
  const runtime::Device device = runtime::open_device();
  const runtime::ContextScope scope(device);
  const runtime::Settings settings{.cache = {.writable = scratch.path()}, .nvrtc = stand_in::library_path()};
  // The stand-in times nothing, so only a layer with nothing to time can finish.
  const Spec untimed{.experts = 8, .top_k = 1, .hidden = 128, .intermediate = 128, .layout = Layout::batched};
  tuning::TunePlan plan{.jobs = {{"first", {untimed}, 1}, {"second", {small_spec}, 1}}, .budget_seconds = 1e-9};
  tuning::Watch watch;
  struct Killed {};
  plan.progress = [](std::string_view text) {
    if (text.ends_with("second: failed")) throw Killed{};
  };
  EXPECT_THROW(std::ignore = tuning::tune(device, settings, plan, watch), Killed);

  std::vector<std::string> said;
  plan.progress = [&](std::string_view text) { said.emplace_back(text); };
  plan.budget_seconds = 2e-9;
  const std::string error = tuning::tune(device, settings, plan, watch).at(1).at("error");
  EXPECT_THAT(error, HasSubstr("the budget of 2e-09 s"));
  EXPECT_THAT(said, testing::ElementsAre("[1/2] first: already tuned", "[2/2] second: failed"));
}

TEST_F(ApiTest, CachedDefaultsServeWhereARecordsKernelsAreMissing) {
  const std::string untuned = Plan(large_spec, options).config(64);
  const runtime::Device device = runtime::open_device(0, false);
  const runtime::Compiler compiler({.cache = {.writable = scratch.path()}}, device.target);
  const codegen::Config tuned = codegen::candidate_configs(large_spec, device.target, 64).back();
  ASSERT_TRUE(tuning::Records(compiler, large_spec).store(tuning::hardware_key(device), {64, tuned, 2, 1, 7}));
  options.no_compile = true;
  EXPECT_EQ(Plan(large_spec, options).config(64), untuned);
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("tuned kernels are missing")));
  std::filesystem::remove_all(scratch.path() / "entries");
  EXPECT_THAT([&] { Plan(large_spec, options); }, fails_with("compiling is turned off"));
}

TEST_F(ApiTest, BadRequestsNameTheValueAndLaunchNothing) {
  Spec spec = small_spec;
  spec.first_expert = 6;
  spec.local_experts = 4;
  EXPECT_THAT([&] { Plan(spec, options); }, fails_with("first_expert is 6"));
  EXPECT_THAT([&] { Plan(small_spec, {.max_tokens = 0}); }, fails_with("max_tokens is 0"));
  EXPECT_THAT([&] { Plan(small_spec, {.tune_seconds = -1}); }, fails_with("tune_seconds is -1"));
  EXPECT_THAT([&] { build_cache(small_spec, "hopper", options); }, fails_with("'hopper'"));
  EXPECT_EQ(state().compiles, 0);

  const Plan plan(small_spec, options);
  Args args = plain_call(small_spec, 4);
  args.workspace_bytes = 10;
  EXPECT_THAT([&] { plan.run(args, nullptr); }, fails_with("workspace_bytes is 10"));
  EXPECT_THAT([&] { plan.run(plain_call(small_spec, 65), nullptr); }, fails_with("is 65", "max_tokens"));
  EXPECT_THAT([&] { return plan.config(-1); }, fails_with("is -1"));
  EXPECT_THAT([&] { return plan.workspace_bytes(65); }, fails_with("is 65"));
  EXPECT_EQ(state().launches, 0);
}

TEST_F(ApiTest, TheCAbiChecksPointersAndStructSizes) {
  moejit_spec spec = detail::convert_spec(moejit_default_spec(), small_spec);
  moejit_plan* plan = nullptr;
  EXPECT_EQ(moejit_plan_create(&spec, nullptr, nullptr), MOEJIT_INVALID_ARGUMENT);
  EXPECT_EQ(moejit_plan_create(nullptr, nullptr, &plan), MOEJIT_INVALID_ARGUMENT);
  EXPECT_EQ(moejit_plan_run(nullptr, nullptr, nullptr), MOEJIT_INVALID_ARGUMENT);
  EXPECT_EQ(moejit_plan_stats(nullptr, nullptr), MOEJIT_INVALID_ARGUMENT);
  EXPECT_EQ(moejit_build_cache(&spec, nullptr, nullptr, nullptr), MOEJIT_INVALID_ARGUMENT);
  moejit_plan_destroy(nullptr);

  spec.weights = MOEJIT_WEIGHTS_NVFP4 + 1;
  EXPECT_EQ(moejit_plan_create(&spec, nullptr, &plan), MOEJIT_INVALID_ARGUMENT);
  for (const std::uint32_t size : {0U, spec.struct_size + 4}) {
    spec.struct_size = size;
    EXPECT_EQ(moejit_plan_create(&spec, nullptr, &plan), MOEJIT_INVALID_ARGUMENT);
    EXPECT_THAT(moejit_last_error(), HasSubstr("spec.struct_size is " + std::to_string(size)));
  }
  std::jthread([] { EXPECT_STREQ(moejit_last_error(), ""); }).join();
  EXPECT_EQ(plan, nullptr);
}

/// As the first release's header had it, with garbage where the later fields are now.
template <class Struct>
Struct cut_at(Struct whole, std::size_t size) {
  std::memset(reinterpret_cast<char*>(&whole) + size, 0xFF, sizeof whole - size);
  whole.struct_size = size;
  return whole;
}

TEST_F(ApiTest, TheFirstReleasesStructsStillServe) {
  const auto spec = cut_at(detail::convert_spec(moejit_default_spec(), small_spec), 144);
  const auto c_options = cut_at(detail::c_options(options), 72);
  auto args = cut_at<moejit_args>(plain_call(small_spec, 4), 2664);
  moejit_plan* plan = nullptr;
  ASSERT_EQ(moejit_plan_create(&spec, &c_options, &plan), MOEJIT_OK) << moejit_last_error();
  EXPECT_EQ(moejit_plan_run(plan, &args, nullptr), MOEJIT_OK) << moejit_last_error();
  EXPECT_GT(state().launches, 0);
  args.struct_size -= 8;
  EXPECT_EQ(moejit_plan_run(plan, &args, nullptr), MOEJIT_INVALID_ARGUMENT);
  moejit_plan_destroy(plan);
}

TEST_F(ApiTest, AnOpOnlyLaunchesAndOnItsOwnGpu) {
  options.device = 1;
  const Op top_k(OpKind::top_k, {.experts = 8, .top_k = 2}, options);
  TopKArgs args;
  args.logits = tensor(far_address(1), DType::bf16, {4, 8}, 1);
  args.ids = tensor(far_address(2), DType::int32, {4, 2}, 1);
  args.weights = tensor(far_address(3), DType::fp32, {4, 2}, 1);
  const std::size_t allocations_before = allocations;
  top_k.run(args, nullptr);
  EXPECT_EQ(allocations, allocations_before);
  EXPECT_EQ(state().last_launch.context->gpu, 1);
  EXPECT_EQ(current_context(), nullptr);
  EXPECT_THAT([&] { top_k.run(SumArgs(), nullptr); }, fails_with("of kind top_k"));
  EXPECT_EQ(state().launches, 1);
}

TEST_F(ApiTest, AnImportedGemmRunsAndLeavesACaptureValid) {
  state().allocates = state().capturing = true;
  options.max_tokens = 4096;
  Spec spec = small_spec;
  spec.weights = WeightFormat::mxfp4;
  spec.activation = Activation::none;
  spec.gemm_only = true;
  const Importer importer(spec, MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, options);
  int place = 10;
  Args args = importer.make_layer([&](std::size_t /*bytes*/) { return far_address(place++); });
  Source source;
  source.stacked_experts = 8;
  source.up.weights = tensor(far_address(1), DType::uint8, {8, 96, 64});
  source.up.scales = tensor(far_address(2), DType::uint8, {8, 96, 4});
  importer.run(source, args, nullptr);
  importer.finish(nullptr);
  EXPECT_EQ(state().launches, 1);

  const Plan plan(spec, options);
  args.input = tensor(far_address(3), spec.dtype, {4096, 128});
  args.ids = tensor(far_address(4), DType::int32, {4096, 2});
  args.output = tensor(far_address(5), spec.dtype, {4096, 2, 96});
  args.workspace = far_address(6);
  args.workspace_bytes = plan.workspace_bytes();
  plan.run(args, nullptr);
  EXPECT_GT(state().launches, 1);
  EXPECT_FALSE(state().capture_spoiled);
}

TEST_F(ApiTest, PrintsOnlyWhenAsked) {
  options.cache_dir = "";
  options.log = nullptr;
  const auto printed_with = [&](const char* log) {
    setenv("MOEJIT_LOG", log, 1);
    testing::internal::CaptureStderr();
    EXPECT_GT(Plan(small_spec, options).stats().compiled, 0);
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(printed_with("1"), HasSubstr("moejit: compiled"));
  EXPECT_THAT(printed_with("warning"), testing::MatchesRegex("moejit: warning: there is no writable cache[^\n]*\n"));
  EXPECT_EQ(printed_with(""), "");
}

}  // namespace
}  // namespace moejit
