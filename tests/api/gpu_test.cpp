// The shared library on a real GPU: streams, threads, graphs and start-up.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <thread>

#include "moejit/moejit.hpp"
#include "reference/layer.hpp"
#include "runtime/bind.hpp"
#include "runtime/device.hpp"
#include "runtime/resources.hpp"
#include "tests/scratch_folder.hpp"

namespace moejit {
namespace {

using Bits = std::vector<std::uint16_t>;

constexpr Spec spec{.experts = 16, .top_k = 4, .hidden = 256, .intermediate = 128};

/// One caller: its stream, and random bf16 tensors for up to `max_tokens` tokens.
class Caller {
 public:
  Caller(int max_tokens, std::size_t workspace_bytes, unsigned seed)
      : random_(seed),
        input_(normal(max_tokens * spec.hidden, 1)),
        logits_(normal(max_tokens * spec.experts, 1)),
        gate_up_(normal(spec.experts * 2 * spec.intermediate * spec.hidden, 0.06F)),
        down_(normal(spec.experts * spec.hidden * spec.intermediate, 0.09F)),
        output_(input_.size()),
        workspace_(workspace_bytes) {}

  [[nodiscard]] Args args(int tokens) const {
    Args args;
    args.input = tensor(input_.data(), spec.dtype, {tokens, spec.hidden});
    args.logits = tensor(logits_.data(), spec.dtype, {tokens, spec.experts});
    args.gate_up = tensor(gate_up_.data(), spec.dtype, {spec.experts, 2 * spec.intermediate, spec.hidden});
    args.down = tensor(down_.data(), spec.dtype, {spec.experts, spec.hidden, spec.intermediate});
    args.output = tensor(output_.data(), spec.dtype, {tokens, spec.hidden});
    args.workspace = workspace_.data();
    args.workspace_bytes = workspace_.size();
    return args;
  }

  /// Leaves NaNs behind, so that the next call has to write the output anew.
  [[nodiscard]] Bits take_output(int tokens) const {
    Bits bits(static_cast<std::size_t>(tokens) * spec.hidden);
    stream.copy(bits.data(), output_.data(), 2 * bits.size());
    stream.fill(output_.data(), 0xFF, 2 * bits.size());
    return bits;
  }

  [[nodiscard]] Bits run(const Plan& plan, int tokens) const {
    plan.run(args(tokens), stream.get());
    return take_output(tokens);
  }

  /// Compares the last row with the reference.
  void expect_right(const Bits& output) const {
    const int row = static_cast<int>(output.size()) / spec.hidden - 1;
    const std::vector<double> expected = reference::output_rows(
        spec, runtime::bind(spec, row + 1, 0, args(row + 1)), {&row, 1},
        [this](void* to, const void* from, std::size_t bytes) { stream.copy(to, from, bytes); })[0];
    double error = 0;
    for (int i = 0; i < spec.hidden; ++i) {
      error += std::pow(std::bit_cast<float>(std::uint32_t{output[row * spec.hidden + i]} << 16) - expected[i], 2);
    }
    EXPECT_LE(std::sqrt(error / std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0)), 0.006);
  }

  runtime::Stream stream;

 private:
  runtime::DeviceBuffer normal(int count, float deviation) {
    std::normal_distribution<float> distribution(0, deviation);
    Bits bits(count);
    for (std::uint16_t& value : bits) value = std::bit_cast<std::uint32_t>(distribution(random_)) >> 16;
    runtime::DeviceBuffer buffer(2 * bits.size());
    stream.copy(buffer.data(), bits.data(), buffer.size());
    return buffer;
  }

  std::mt19937 random_;
  runtime::DeviceBuffer input_, logits_, gate_up_, down_, output_, workspace_;
};

class ApiOnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!runtime::has_gpu()) GTEST_SKIP() << "There is no GPU";
    device = runtime::open_device(0);
    scope.emplace(device);
  }

  ScratchFolder scratch;
  Options options{.max_tokens = 8192, .tune = false, .cache_dir = scratch.path(), .cache_path = ""};
  runtime::Device device;
  std::optional<runtime::ContextScope> scope;
};

TEST_F(ApiOnGpu, TwoThreadsShareAPlanAndGetTheBitsOfRunningAlone) {
  const Plan plan(spec, options);
  constexpr std::array token_counts = {1, 7, 300, 4096};
  const std::array<Caller, 2> callers = {Caller(4096, plan.workspace_bytes(), 1),
                                         Caller(4096, plan.workspace_bytes(), 2)};
  std::array<std::vector<Bits>, 2> alone;
  for (int who = 0; who < 2; ++who) {
    for (const int tokens : token_counts)
      callers[who].expect_right(alone[who].emplace_back(callers[who].run(plan, tokens)));
  }
  const auto rounds = [&](int who) {
    for (int round = 0; round < 1000; ++round) {
      const std::size_t size = (round >> who) % token_counts.size();
      plan.run(callers[who].args(token_counts[size]), callers[who].stream.get());  // No context is current here
      const runtime::ContextScope for_copying(device);
      ASSERT_TRUE(callers[who].take_output(token_counts[size]) == alone[who][size]) << "round " << round;
    }
  };
  const std::jthread first(rounds, 0);
  const std::jthread second(rounds, 1);
}

TEST_F(ApiOnGpu, AGraphOutlivesALargerCallOutsideIt) {
  const Plan plan(spec, options);
  const Caller caller(8192, plan.workspace_bytes(), 1);
  const runtime::Graph graph(
      caller.stream.get(), [&] { plan.run(caller.args(8), caller.stream.get()); }, CU_STREAM_CAPTURE_MODE_GLOBAL);
  const Bits eager = caller.run(plan, 8);
  caller.expect_right(eager);
  caller.expect_right(caller.run(plan, 8192));
  graph.launch(caller.stream.get());
  EXPECT_TRUE(caller.take_output(8) == eager);
}

class DuringCapture : public ApiOnGpu, public testing::WithParamInterface<bool> {};
INSTANTIATE_TEST_SUITE_P(Tuning, DuringCapture, testing::Bool());

TEST_P(DuringCapture, APlanCanBeMadeAndRun) {
  options.max_tokens = 8;
  options.tune = GetParam();
  options.tune_seconds = 2;
  const Caller caller(8, 64 << 20, 1);
  std::optional<Plan> plan;
  const runtime::Graph graph(
      caller.stream.get(), [&] { plan.emplace(spec, options).run(caller.args(8), caller.stream.get()); },
      CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_EQ(plan->stats().tuned > 0, GetParam());
  graph.launch(caller.stream.get());
  caller.expect_right(caller.take_output(8));
}

TEST_F(ApiOnGpu, SecondUseCompilesAndTunesNothing) {
  options.max_tokens = 512;
  options.tune = true;
  const Plan first(spec, options);
  EXPECT_GT(first.stats().tuned, 0);
  const Plan second(spec, options);
  EXPECT_EQ(second.stats().compiled, 0);
  EXPECT_EQ(second.stats().tuned, 0);
  const Caller caller(512, first.workspace_bytes(), 1);
  for (const int tokens : {1, 16, 512}) {
    EXPECT_EQ(second.config(tokens), first.config(tokens));
    EXPECT_TRUE(caller.run(second, tokens) == caller.run(first, tokens));
  }
}

}  // namespace
}  // namespace moejit
