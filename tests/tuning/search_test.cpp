#include "tuning/search.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "reference/number.hpp"
#include "tuning/sample.hpp"

namespace moejit::tuning {
namespace {

using ::testing::ElementsAre;
using ::testing::IsSupersetOf;

struct Fake {
  double us = 100;
  bool right = true;
  double ready_at = 0;
};

/// A GPU on which a check or a timing takes 100 calls' time.
struct FakeGpu {
  std::vector<std::vector<Fake>> ranges;
  double noise = 0;
  std::mt19937 random{1};
  double now = 0;
  std::vector<double> spent{};

  std::vector<Verdict> search(double deadline) {
    spent.assign(ranges.size(), 0);
    const auto use = [this](Trial trial) {
      const Fake& fake = ranges[trial.range][trial.rank];
      EXPECT_GE(now, fake.ready_at) << "used before it was compiled";
      now += fake.us * 1e-4;
      spent[trial.range] += fake.us * 1e-4;
      return fake;
    };
    std::vector<int> counts;
    for (const auto& range : ranges) counts.push_back(static_cast<int>(range.size()));
    const Trials trials{.is_ready = [this](Trial trial) { return ranges[trial.range][trial.rank].ready_at <= now; },
                        .check = [&](Trial trial) { return use(trial).right; },
                        .time =
                            [&](Trial trial, double /*cutoff_us*/) {
                              const Fake fake = use(trial);
                              EXPECT_TRUE(fake.right) << "a wrong candidate was timed";
                              return fake.us * (1 + noise * std::uniform_real_distribution(-1.0, 1.0)(random));
                            },
                        .wait = [this] { now += 0.01; },
                        .seconds = [this] { return now; }};
    return tuning::search(counts, trials, deadline);
  }
};

TEST(Search, FindsTheFastestOfEachRange) {
  FakeGpu gpu{{{{100}, {90}, {70}, {80}}, {{10}, {11}}, {}}};
  const auto verdicts = gpu.search(10);
  EXPECT_EQ(verdicts[0].rank, 2);
  EXPECT_EQ(verdicts[0].default_us, 100);
  EXPECT_EQ(verdicts[0].best_us, 70);
  EXPECT_EQ(verdicts[1].rank, 0);
  EXPECT_EQ(verdicts[1].best_us, 10);
  EXPECT_EQ(verdicts[2].tried, 0);
}

TEST(Search, DropsAFastWrongCandidateAndGoesOn) {
  FakeGpu gpu{{{{100}, {10, false}, {20, false}, {80}}}};
  const Verdict verdict = gpu.search(10)[0];
  EXPECT_EQ(verdict.rank, 3);
  EXPECT_EQ(verdict.tried, 4);
}

TEST(Search, PrefersASlowRightCandidateToAWrongDefault) {
  FakeGpu gpu{{{{100, false}, {300}}, {{100, false}, {50, false}}}};
  const auto verdicts = gpu.search(10);
  EXPECT_EQ(verdicts[0].rank, 1);
  EXPECT_EQ(verdicts[1].rank, 0);
  EXPECT_EQ(verdicts[1].best_us, 0);
}

TEST(Search, KeepsTheDefaultUnlessItIsBeatenByTwoPercent) {
  FakeGpu gpu{{{{100}, {98.5}}, {{100}, {97}}}};
  const auto verdicts = gpu.search(10);
  EXPECT_EQ(verdicts[0].rank, 0);
  EXPECT_EQ(verdicts[0].best_us, 100);
  EXPECT_EQ(verdicts[1].rank, 1);
}

TEST(Search, NoiseSeldomUnseatsTheDefaultAndSeldomHidesARealGain) {
  FakeGpu close{.ranges = {1000, {{100}, {99}}}, .noise = 0.03};
  EXPECT_GE(std::ranges::count(close.search(1e6), 0, &Verdict::rank), 990);
  FakeGpu clear{.ranges = {1000, {{100}, {92}}}, .noise = 0.03};
  EXPECT_GE(std::ranges::count(clear.search(1e6), 1, &Verdict::rank), 990);
}

TEST(Search, SharesTheBudgetFairlyAndEndsOnTimeWithItsFinalsHeld) {
  FakeGpu gpu;
  for (const double us : {10.0, 100.0, 400.0}) {
    gpu.ranges.emplace_back(2000, Fake{us * 0.95}).front().us = us;
  }
  const auto verdicts = gpu.search(6);
  EXPECT_LE(gpu.now, 6);
  EXPECT_GE(gpu.now, 5.5);
  for (std::size_t range = 0; range < verdicts.size(); ++range) {
    EXPECT_EQ(verdicts[range].rank, 1);
    EXPECT_NEAR(gpu.spent[range], 2, 0.4);
  }
}

TEST(Search, ASlowCompileHoldsUpOnlyItsOwnRange) {
  FakeGpu gpu{{{{.ready_at = 100}, {.us = 50, .ready_at = 100}}, {{100}, {.us = 50, .ready_at = 1}}}};
  const auto verdicts = gpu.search(2);
  EXPECT_EQ(verdicts[0].tried, 0);
  EXPECT_EQ(verdicts[0].rank, 0);
  EXPECT_EQ(verdicts[1].rank, 1);
  EXPECT_NEAR(gpu.now, 2, 0.05);
}

TEST(Sample, HasEveryRowOfASmallCaseAndTheEdgesOfALargeOne) {
  for (int rows = 0; rows <= 300; ++rows) {
    std::vector<int> all(rows);
    std::iota(all.begin(), all.end(), 0);
    ASSERT_EQ(sample_rows(rows, 300), all);
  }
  EXPECT_THAT(sample_rows(300, 4), ElementsAre(0, 255, 256, 299));
  EXPECT_THAT(sample_rows(16384, 64), IsSupersetOf({0, 7, 8, 63, 64, 127, 128, 8191, 8192, 16383}));
  EXPECT_EQ(sample_rows(16384, 64).size(), 64U);
}

std::vector<std::uint16_t> bf16(std::initializer_list<double> values) {
  std::vector<std::uint16_t> bits;
  for (const double value : values) bits.push_back(reference::to_bits(value, DType::bf16));
  return bits;
}

TEST(NearTie, IsFoundOnlyAtTheEdgeOfTheChoice) {
  const Spec spec{.experts = 4, .top_k = 2, .router = Router::sigmoid_bias};
  const auto logits = bf16({0, 0, 0, 0});
  EXPECT_TRUE(is_near_tie(spec, logits, std::array{0.3F, 0.2F, 0.1F, 0.2000001F}));
  EXPECT_TRUE(is_near_tie(spec, logits, std::array{0.3F, 0.2000001F, 0.1F, 0.2F}));
  EXPECT_FALSE(is_near_tie(spec, logits, std::array{0.3F, 0.2F, 0.1F, 0.201F}));
  EXPECT_FALSE(is_near_tie(spec, logits, std::array{0.3F, 0.3F, 0.1F, 0.1F}));
}

TEST(NearTie, IsFoundBetweenGroups) {
  const Spec spec{.experts = 4, .top_k = 1, .router = Router::sigmoid_grouped, .groups = 2};
  EXPECT_TRUE(is_near_tie(spec, bf16({0, 0, 0, 0}), std::array{0.4F, 0.1F, 0.3F, 0.2F}));
  EXPECT_FALSE(is_near_tie(spec, bf16({0, 0, 0, 0}), std::array{0.4F, 0.1F, 0.3F, 0.21F}));
}

TEST(NearTie, IsFoundOnSparsemixersThreshold) {
  const Spec spec{.experts = 3, .top_k = 1, .router = Router::sparsemixer};
  EXPECT_TRUE(is_near_tie(spec, bf16({200.0 / 128, 196.0 / 128, 0}), {}));
  EXPECT_FALSE(is_near_tie(spec, bf16({200.0 / 128, 197.0 / 128, 0}), {}));
}

}  // namespace
}  // namespace moejit::tuning
