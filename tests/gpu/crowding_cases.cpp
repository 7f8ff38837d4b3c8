// The layer among other work: with few multiprocessors, and behind a kernel that lets it start too soon.
#include <gtest/gtest.h>

#include "tests/gpu/gpu.hpp"
#include "tuning/check.hpp"

namespace moejit::gpu {
namespace {

using cases::Layer;
using runtime::check;
using runtime::driver;

constexpr const char* neighbours = R"(
__device__ unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

// Counts the blocks that are running in state[0], until state[1] is set or five seconds have passed.
extern "C" __global__ void hold(int* state) {
  atomicAdd(state, 1);
  const unsigned long long end = nanoseconds() + 5000000000ULL;
  while (atomicAdd(state + 1, 0) == 0 && nanoseconds() < end) __nanosleep(1000);
  atomicAdd(state, -1);
}

extern "C" __global__ void copy_late(uint4* to, const uint4* from, int count) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  const unsigned long long end = nanoseconds() + 1000000;
  while (nanoseconds() < end) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
)";

runtime::Kernel neighbour(const std::string& name, int threads, int shared_bytes = 0) {
  const runtime::Source source{name, neighbours};
  return {device(), *compiler().cubins({&source, 1}).front(), name, threads, shared_bytes};
}

/// The call's tensors hold poison until a preceding kernel, which signals at once, fills them a millisecond later.
class LateGpu final : public RealGpu {
 public:
  std::shared_ptr<void> allocate(const char* /*name*/, std::size_t bytes, bool /*writable*/) override {
    const std::size_t offset = std::exchange(used_, used_ + (bytes + 255) / 256 * 256);
    if (used_ > capacity) throw Failure(Fault::internal, "the call needs more than {} bytes", capacity);
    return {live_.data<char>() + offset, [](void*) {}};
  }
  void copy(void* to, const void* from, std::size_t bytes) override { RealGpu::copy(diverted(to), from, bytes); }
  void fill(void* to, unsigned char byte, std::size_t bytes) override { RealGpu::fill(diverted(to), byte, bytes); }

  void run(const codegen::Program& program, const device::Args& args, void* workspace) override {
    loaded(program);
    stream().fill(live_.data(), cases::nan_byte, used_);
    copy_late_(1, stream().get(), live_.data(), staged_.data(), static_cast<int>(used_ / 16));
    RealGpu::run(program, args, workspace);
  }

 private:
  static constexpr std::size_t capacity = 64 << 20;

  void* diverted(void* address) const {
    const auto offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(live_.data());
    return offset < capacity ? staged_.data<char>() + offset : address;
  }

  runtime::DeviceBuffer live_{capacity};
  runtime::DeviceBuffer staged_{capacity};
  runtime::Kernel copy_late_ = neighbour("copy_late", 256);
  std::size_t used_ = 0;
};

void check_after_late_writer(const Layer& layer) {
  LateGpu machine;
  Layer late = layer;
  late.machine = &machine;
  for (const int tokens : {1, layer.max_tokens}) {
    const cases::Call call = layer.call(tokens, {.residual = true});
    cases::expect_same_bits(late.check(call).output, layer.run(call).output, call.input.rows);
  }
}

void check_with_held_multiprocessors(const Layer& layer) {
  // Nothing may be allocated, freed or loaded while the holder runs: that would wait for it.
  const tuning::Probe probe(device(), compiler());
  tuning::Problem problem(probe, layer.program.spec, {.max_tokens = layer.max_tokens});
  const tuning::Checker checker(problem, std::array{layer.max_tokens}, tuning::quick_check);
  const runtime::LoadedProgram loaded = load(layer.program);
  const runtime::Kernel hold = neighbour("hold", 1, device().target.shared_bytes());
  const runtime::Stream other;
  const runtime::DeviceBuffer state(2 * sizeof(int));
  const auto set_state = [&](int running, int released) {
    probe.stream().copy(state.data(), std::array{running, released}.data(), state.size());
  };
  const auto holders = [&] {
    int running = 0;
    probe.stream().copy(&running, state.data(), sizeof(running));
    return running;
  };

  ASSERT_EQ(checker.check(layer.max_tokens, tuning::launch_of(loaded)).fault, "");
  for (const int held : {1, device().multiprocessors / 2}) {
    set_state(0, 0);
    hold(held, other.get(), state.data());
    while (holders() < held && driver().cuStreamQuery(other.get()) == CUDA_ERROR_NOT_READY) {
    }
    EXPECT_EQ(checker.check(layer.max_tokens, tuning::launch_of(loaded)).fault, "");
    EXPECT_EQ(holders(), held) << "the layer waited for the held multiprocessors";
    set_state(0, 1);
    other.synchronize();
  }
}

runtime::Owned<CUgreenCtx_st> green_context(unsigned multiprocessors) {
  CUdevice handle = 0;
  CUdevResource all{};
  CUdevResource some{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  unsigned groups = 1;
  check(driver().cuDeviceGet(&handle, device().ordinal), "finding the GPU");
  check(driver().cuDeviceGetDevResource(handle, &all, CU_DEV_RESOURCE_TYPE_SM), "listing the multiprocessors");
  check(driver().cuDevSmResourceSplitByCount(&some, &groups, &all, nullptr, 0, multiprocessors), "splitting them");
  check(driver().cuDevResourceGenerateDesc(&description, &some, 1), "describing them");
  check(driver().cuGreenCtxCreate(&green, description, handle, CU_GREEN_CTX_DEFAULT_STREAM), "making a green context");
  return {green, [](CUgreenCtx made) { driver().cuGreenCtxDestroy(made); }};
}

void check_in_small_context(const Layer& layer) {
  if (driver().cuGreenCtxCreate == nullptr) GTEST_SKIP() << "green contexts need a driver for CUDA 12.4";
  constexpr int multiprocessors = 8;
  const auto green = green_context(multiprocessors);
  CUcontext context = nullptr;
  check(driver().cuCtxFromGreenCtx(&context, green.get()), "using the green context");
  const runtime::ContextScope scope(context);
  runtime::Device small = runtime::open_device();
  EXPECT_EQ(small.multiprocessors, multiprocessors);

  const tuning::Probe probe(small, compiler());
  tuning::Problem problem(probe, layer.program.spec, {.max_tokens = layer.max_tokens});
  const tuning::Checker checker(problem, std::array{layer.max_tokens}, tuning::quick_check);
  // The second time the grids are sized for the whole GPU, as they are under a limit that the driver does not report.
  for (const int believed : {multiprocessors, device().multiprocessors}) {
    small.multiprocessors = believed;
    const runtime::LoadedProgram loaded = load(layer.program, small);
    EXPECT_EQ(checker.check(layer.max_tokens, tuning::launch_of(loaded)).fault, "");
  }
}

}  // namespace

void add_crowding_cases(cases::Table& table) {
  constexpr Spec busy{.experts = 32, .top_k = 4, .hidden = 1024, .intermediate = 512};
  table.add("HeldMultiprocessors", busy, 2048, cases::each_family, check_with_held_multiprocessors);
  table.add("EightMultiprocessors", busy, 2048, cases::each_family, check_in_small_context);

  table.add("LateWriter",
            {.experts = 8,
             .top_k = 2,
             .hidden = 128,
             .intermediate = 128,
             .router = Router::sigmoid_bias,
             .gate_up_bias = true,
             .down_bias = true,
             .shared_intermediate = 128,
             .shared_gate = true,
             .local_experts = 6,
             .expert_map = true},
            300, cases::each_family, check_after_late_writer);
  table.add("LateWriter",
            {.experts = 4,
             .top_k = 2,
             .hidden = 128,
             .intermediate = 128,
             .weights = WeightFormat::int8_w8a8,
             .static_scales = true,
             .smoothing = true},
            300, cases::each_family, check_after_late_writer);
  table.add("LateCounts", {.experts = 8, .top_k = 1, .hidden = 128, .intermediate = 128, .layout = Layout::sorted}, 300,
            cases::sorting_families, check_after_late_writer);
}

}  // namespace moejit::gpu
