#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "reference/number.hpp"
#include "tests/tuning/fake_gpu.hpp"
#include "tuning/finals.hpp"
#include "tuning/sample.hpp"

namespace moejit::tuning {
namespace {

using codegen::Config;
using codegen::Family;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;

constexpr Spec searched{.experts = 64, .top_k = 4, .hidden = 2048, .intermediate = 512};

Config candidate(int tokens, int rank) { return codegen::candidate_configs(searched, {}, tokens).at(rank); }

std::vector<Standing> ranges_of(std::initializer_list<int> ends, Effort effort = Effort::full) {
  std::vector<Record> defaults;
  for (const int end : ends) defaults.push_back(default_record(searched, {}, end));
  return open_standings(searched, {}, defaults, effort);
}

/// So long for each of the first candidates, and twice the longest of those for any other config.
auto times_by_rank(int tokens, const std::vector<double>& times) {
  return [times, candidates = codegen::candidate_configs(searched, {}, tokens)](const Trial& trial) {
    const std::size_t rank = std::ranges::find(candidates, trial.config) - candidates.begin();
    return rank < times.size() ? times[rank] : 2 * std::ranges::max(times);
  };
}

/// A bowl with its lowest point at `best`, and other families far above it.
auto bowl_around(const Config& best) {
  return [best](const Trial& trial) {
    const auto off = [](int size, int wanted) { return std::abs(std::log2(1.0 * size / wanted)); };
    double steps = off(trial.config.tokens, best.tokens);
    for (const auto& [tile, wanted] : {std::pair(trial.config.up, best.up), std::pair(trial.config.down, best.down)}) {
      steps += off(tile.rows, wanted.rows) + off(tile.depth, wanted.depth) + off(tile.stages, wanted.stages) +
               off(tile.warps, wanted.warps);
    }
    return trial.config.family == best.family ? 100 + 3 * steps : 300;
  };
}

TEST(Search, StepsFromTheCandidatesToWhatTheWholeGridFindsInFewerTrials) {
  const Config best{Family::few, 2, {32, 64, 4, 4}, {64, 64, 1, 4}};
  FakeGpu full;
  FakeGpu exhaustive;
  full.us = exhaustive.us = bowl_around(best);
  EXPECT_EQ(full.search(ranges_of({2}))[0].record.config, best);
  EXPECT_EQ(exhaustive.search(ranges_of({2}, Effort::exhaustive))[0].record.config, best);
  EXPECT_LT(full.outcomes.size(), exhaustive.outcomes.size());
  for (const Config& config : Grid{searched, {}, 2}.all_with_equal_tiles()) {
    ASSERT_EQ(exhaustive.checked.count(FakeGpu::key({2, config})), 1U) << to_string(config);
  }
}

TEST(Search, FindsFewTokenTilesThatNoStepLeadsTo) {
  const Config best{Family::few, 8, {32, 64, 4, 8}, {32, 128, 1, 16}};
  FakeGpu gpu;
  gpu.us = [&](const Trial& trial) {
    const Config& config = trial.config;
    if (config.family != Family::few) return 100;
    return config == best ? 85 : config.up == best.up ? 140 : 160;
  };
  EXPECT_EQ(gpu.search(ranges_of({8}))[0].record.config, best);
}

TEST(Search, GivesUpOnAFamilyThatIsFarBehind) {
  FakeGpu gpu;
  gpu.compile_seconds = [](const Trial&) { return 0; };
  gpu.us = bowl_around(candidate(4, 0));
  std::ignore = gpu.search(ranges_of({4}));
  EXPECT_EQ(
      std::ranges::count(gpu.outcomes, Family::stream, [](const Outcome& one) { return one.trial.config.family; }), 1);
}

TEST(Search, AQuickOneTriesAFewRivalsAndTheRecordedConfig) {
  const Record recorded{1, {Family::few, 1, {32, 64, 4, 4}, {64, 64, 1, 4}}};
  FakeGpu gpu;
  gpu.us = bowl_around(recorded.config);
  EXPECT_EQ(gpu.search(open_standings(searched, {}, {&recorded, 1}, Effort::quick))[0].record.config, recorded.config);
  EXPECT_LE(gpu.outcomes.size(), 5U);
}

TEST(Search, DropsAFastWrongCandidateAndGoesOn) {
  FakeGpu gpu;
  gpu.us = times_by_rank(1, {100, 10, 20, 80});
  gpu.is_right = [&](const Trial& trial) { return gpu.us(trial) > 20; };
  const Record record = gpu.search(ranges_of({1}))[0].record;
  EXPECT_EQ(record, (Record{1, candidate(1, 3), 100, 80, static_cast<int>(gpu.outcomes.size())}));
}

TEST(Search, PrefersASlowRightCandidateToAWrongDefaultAndFailsIfNoneIsRight) {
  FakeGpu gpu;
  gpu.us = times_by_rank(1, {100, 300});
  gpu.is_right = [&](const Trial& trial) { return gpu.us(trial) > 100; };
  EXPECT_EQ(gpu.search(ranges_of({1}))[0].record.config, candidate(1, 1));
  gpu.is_right = [](const Trial&) { return false; };
  EXPECT_THAT([&] { gpu.search(ranges_of({1})); }, testing::ThrowsMessage<Failure>(HasSubstr("row 3 is wrong")));
}

TEST(Search, NeverBuysSkewedSpeedWithUniformSpeed) {
  for (const double uniform_us : {99.0, 104.0}) {
    FakeGpu gpu;
    gpu.us = times_by_rank(1, {100, uniform_us});
    gpu.skewed_us = times_by_rank(1, {100, 70});
    EXPECT_EQ(gpu.search(ranges_of({1}))[0].record.config, candidate(1, uniform_us < 100 ? 1 : 0));
  }
}

TEST(Duel, NoiseSeldomUnseatsTheHolderAndSeldomHidesARealGain) {
  const auto wins_in_1000 = [](double rival_us, double noise) {
    const std::array configs{candidate(1, 0), candidate(1, 1)};
    FakeGpu gpu;
    gpu.us = times_by_rank(1, {100, rival_us});
    gpu.noise = noise;
    int wins = 0;
    for (int i = 0; i < 1000; ++i) wins += duel(gpu, 1, configs[0], configs[1], 1e6).end == Duel::End::beaten ? 1 : 0;
    return wins;
  };
  EXPECT_LE(wins_in_1000(99, 0.03), 10);
  EXPECT_GE(wins_in_1000(92, 0.03), 990);
  EXPECT_EQ(wins_in_1000(99, 0.002), 0);
  EXPECT_GE(wins_in_1000(98, 0.002), 990);
}

TEST(Search, HandsOverInsideARangeWhereThatPays) {
  for (const int last_win : {4, 6}) {
    FakeGpu gpu;
    gpu.us = [&](const Trial& trial) {
      return trial.config.family != Family::few ? 100 : trial.tokens <= last_win ? 90 : 105;
    };
    const std::vector<Verdict> verdicts = gpu.search(ranges_of({4, 8}));
    const Record& record = verdicts[1].record;
    EXPECT_EQ(verdicts[0].record.config.family, Family::few);
    EXPECT_NE(record.config.family, Family::few);
    ASSERT_EQ(record.lower.has_value(), last_win == 6);
    if (!record.lower) continue;
    EXPECT_EQ(record.lower->tokens, 6);
    EXPECT_EQ(record.lower->config.family, Family::few);
    EXPECT_FALSE(codegen::why_illegal(searched, {}, record.lower->config, 8));
    EXPECT_EQ(gpu.checked.count(FakeGpu::key({6, record.lower->config})), 1U);
  }
}

TEST(Search, SharesTheBudgetAndEndsOnTimeWithItsFinalsHeld) {
  FakeGpu gpu;
  gpu.us = [](const Trial& trial) { return trial.tokens * (trial.config == candidate(trial.tokens, 0) ? 1 : 0.95); };
  const std::vector<Verdict> verdicts = gpu.search(ranges_of({512, 2048, 4096}, Effort::exhaustive), 12);
  EXPECT_LE(gpu.now, 12);
  EXPECT_GE(gpu.now, 8);
  for (const Verdict& verdict : verdicts) {
    EXPECT_DOUBLE_EQ(verdict.record.tuned_us, 0.95 * verdict.record.tokens);
    EXPECT_NEAR(gpu.spent[verdict.record.tokens], gpu.now / 3, 0.8);
  }
}

TEST(Search, ResumesWhereItWasKilledAndTriesNothingTwice) {
  const Config best{Family::few, 2, {32, 64, 4, 4}, {64, 64, 1, 4}};
  FakeGpu killed;
  FakeGpu restarted;
  killed.us = restarted.us = bowl_around(best);
  std::ignore = killed.search(ranges_of({2}));
  killed.outcomes.resize(killed.outcomes.size() / 2);

  std::vector<Standing> ranges = ranges_of({2});
  resume(ranges, killed.outcomes);
  EXPECT_EQ(restarted.search(ranges)[0].record.config, best);
  for (const Outcome& done : killed.outcomes) EXPECT_EQ(restarted.checked.count(FakeGpu::key(done.trial)), 0U);
}

TEST(Search, AConfigThatFaultsAfterPassingIsOut) {
  FakeGpu gpu;
  gpu.us = times_by_rank(8, {100, 50});
  std::vector<Standing> ranges = ranges_of({8});
  resume(ranges, std::array{Outcome{{8, candidate(8, 1)}, {50}}, Outcome{{6, candidate(8, 1)}, {}, "it faulted"}});
  EXPECT_EQ(gpu.search(ranges)[0].record.config, candidate(8, 0));
}

TEST(Search, ASlowCompileHoldsUpOnlyItsOwnRangeWhichThenReplacesNothing) {
  const std::array recorded{Record{1, candidate(1, 5)}, default_record(searched, {}, 4)};
  FakeGpu gpu;
  gpu.us = times_by_rank(4, {100, 50});
  gpu.compile_seconds = [](const Trial& trial) { return trial.config == candidate(1, 5) ? 100 : 0.1; };
  const std::vector<Verdict> verdicts = gpu.search(open_standings(searched, {}, recorded, Effort::full), 3);
  EXPECT_EQ(verdicts[0].record, default_record(searched, {}, 1));
  EXPECT_EQ(verdicts[1].record.config, candidate(4, 1));
  EXPECT_LE(gpu.now, 3);
}

TEST(Search, RangesPastTheLastTimedOneTakeItsConfig) {
  FakeGpu gpu;
  gpu.us = times_by_rank(16384, {100, 50});
  const std::vector<Verdict> verdicts = gpu.search(ranges_of({16384, 32768, 65536}));
  EXPECT_EQ(verdicts.size(), 1U);
  EXPECT_EQ(record_for(verdicts, searched, {}, 65536).config, candidate(16384, 1));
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
