// The simulator itself: small kernels with one fault each must be caught.
#include "tests/sim/simulator.hpp"

#include <gmock/gmock.h>

namespace moejit::sim {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr int word_count = 64;

/// Runs each body as one launch of one block of 64 threads, on `in` and `out` of 64 words each.
class Simulator : public testing::Test {
 protected:
  /// Empty when the simulator finds no fault.
  std::string complaint(const std::vector<std::string>& bodies, std::uint64_t seed = 0) {
    std::vector<Module> kernels;
    codegen::Schedule schedule;
    for (const std::string& body : bodies) {
      schedule.launches.at(schedule.launch_count++) = {.kernel = static_cast<int>(kernels.size()), .blocks = 1};
      kernels.emplace_back(codegen::KernelSource{
          .name = "probe", .text = fmt::format(frame, body), .threads = word_count, .shared_bytes = 1024});
    }
    schedule.params.args.counts = in;
    schedule.params.scratch.block_counts = out;
    std::fill_n(in, word_count, 7);
    std::fill_n(out, word_count, 0);
    try {
      simulate(memory, kernels, schedule, true, seed);
    } catch (const Failure& failure) {
      return failure.what();
    }
    return "";
  }

  static constexpr std::string_view frame = R"(#include "ptx/barrier.hpp"
#include "ptx/copy.hpp"
#include "ptx/number.hpp"
using namespace moejit;
using namespace moejit::device;
using namespace ptx;
extern "C" __global__ void probe(const Params params) {{
  const int* in = params.args.counts;
  int* out = params.scratch.block_counts;
  int* shared = reinterpret_cast<int*>(shared_memory());
  const int me = thread_index();
  {}
}})";

  Memory memory;
  int* in = static_cast<int*>(memory.allocate("in", word_count * sizeof(int), false));
  int* out = static_cast<int*>(memory.allocate("out", word_count * sizeof(int), true));
};

TEST_F(Simulator, NamesWildAccesses) {
  const auto after_wait = [&](const std::string& body) { return complaint({"wait_for_previous_kernel();" + body}); };
  EXPECT_EQ(after_wait("out[me] = in[me];"), "");
  EXPECT_THAT(after_wait("out[me] = in[me + 1];"), AllOf(HasSubstr("thread 63"), HasSubstr("byte 256 of in")));
  EXPECT_THAT(after_wait("const_cast<int*>(in)[me] = 1;"), HasSubstr("read-only"));
  EXPECT_THAT(after_wait("*reinterpret_cast<u64*>(out + 1) = 1;"), HasSubstr("misaligned"));
  EXPECT_THAT(after_wait("shared[256] = 1;"), HasSubstr("shared byte 1024"));
}

TEST_F(Simulator, RefusesAccessesThatMayOverlapAnEarlierKernel) {
  const std::string writer = "wait_for_previous_kernel(); let_next_kernel_start(); out[me] = 1;";
  EXPECT_THAT(complaint({"shared[me] = in[me];"}), HasSubstr("the caller's preceding kernel"));
  EXPECT_EQ(complaint({writer, "shared[me] = in[me]; wait_for_previous_kernel(); shared[me] = out[me];"}), "");
  EXPECT_THAT(complaint({writer, "shared[me] = out[me];"}), HasSubstr("launch 1"));
  EXPECT_THAT(complaint({"let_next_kernel_start(); wait_for_previous_kernel();", "shared[me] = in[me];"}),
              HasSubstr("the caller's preceding kernel"));
}

TEST_F(Simulator, SaysWhoWaitsInADeadlock) {
  EXPECT_THAT(complaint({R"(auto* barrier = reinterpret_cast<Barrier*>(shared);
                            if (me == 0) init_barrier(barrier, 2);
                            sync_block();
                            if (me == 0) arrive(barrier);
                            if (me == 40) wait_for_phase(barrier, 0);)"}),
              AllOf(HasSubstr("thread 40 (warp 1) waits in wait_for_phase"), HasSubstr("lacks 1 of 2 arrivals")));
}

TEST_F(Simulator, CopiesLandNoSoonerThanTheirWait) {
  EXPECT_EQ(complaint({R"(wait_for_previous_kernel();
                          if (me > 0) return;
                          copy_async(shared, 0, in, true, 0);
                          commit_copies();
                          out[0] = shared[0];
                          wait_for_copies<0>();
                          out[1] = shared[0];)"}),
            "");
  EXPECT_THAT(std::vector(out, out + 2), testing::ElementsAre(-1, 7));
}

TEST_F(Simulator, RoundsNarrowFloatsOnce) {
  // 1.5 x (1 + 2^-7) is a tie in bf16, which the least subnormal breaks.
  EXPECT_EQ(complaint({R"(wait_for_previous_kernel();
                          out[0] = fma_pairs<Type::bf16>(0x3FC03FC0, 0x3F813F81, 0x00008001);
                          out[1] = fma_pairs<Type::fp16>(0x7BFF0003, 0x40003800, 0);
                          out[2] = clamp_pairs<Type::fp16>(0x7E00FC00, 0x3C003C00);
                          out[3] = pack_bytes<Type::e4m3>(-1e9F, 17) << 16 | pack_bytes<Type::e4m3>(0x3p-10F, 19);
                          out[4] = pack_bytes<Type::int8>(-2.5F, 300);)"}),
            "");
  EXPECT_THAT(std::vector(out, out + 5), testing::ElementsAre(0x3FC23FC1, 0x7C000002, 0x7FFFBC00, 0x58FE5A02, 0x7FFE));
}

TEST_F(Simulator, RunsWarpsInEitherOrder) {
  std::set<int> seen;
  for (int seed = 0; seed < 8; ++seed) {
    ASSERT_EQ(
        complaint({"wait_for_previous_kernel(); if (me == 0) shared[0] = 1; if (me == 32) out[0] = shared[0];"}, seed),
        "");
    seen.insert(out[0]);
  }
  EXPECT_THAT(seen, testing::ElementsAre(-1, 1));
}

}  // namespace
}  // namespace moejit::sim
