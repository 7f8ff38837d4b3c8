#include "tuning/random_routing.hpp"

#include <gmock/gmock.h>

#include <random>

namespace moejit::tuning {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

constexpr int drawn_tokens = 20'000;
// With top 2, the first expert would need more than every token; the others then divide the second choice.
const std::vector<double> lopsided_shares{900, 50, 30, 0, 15, 5};
const std::vector<double> lopsided_chances{1, 0.5, 0.3, 0, 0.15, 0.05};

TEST(RandomRouting, IdsAreDistinctAndFollowTheShares) {
  const std::vector<int> ids = random_ids(drawn_tokens, 2, 6, 1, lopsided_shares);
  std::vector<double> chances(6);
  for (const int id : ids) chances.at(id) += 1.0 / drawn_tokens;
  EXPECT_THAT(chances, Pointwise(DoubleNear(0.01), lopsided_chances));
  for (std::size_t first = 0; first < ids.size(); first += 2) ASSERT_NE(ids[first], ids[first + 1]);
  EXPECT_THAT(random_ids(1, 3, 3, 1, std::vector<double>{0, 7, 0}), ElementsAre(0, 1, 2));
}

TEST(RandomRouting, TheTopLogitsFollowTheShares) {
  const std::vector<float> means = mean_logits_for(lopsided_shares, 2);
  std::mt19937 random(1);
  std::normal_distribution<float> noise;
  std::vector<double> chances(6);
  std::vector<std::pair<float, int>> logits(6);
  for (int token = 0; token < drawn_tokens; ++token) {
    for (int id = 0; id < 6; ++id) logits[id] = {means[id] + noise(random), id};
    std::ranges::sort(logits, std::greater{});
    for (const int place : {0, 1}) chances[logits[place].second] += 1.0 / drawn_tokens;
  }
  EXPECT_THAT(chances, Pointwise(DoubleNear(0.02), lopsided_chances));
}

TEST(RandomRouting, SlotsAreAlignedAsVllmAlignsThem) {
  const AlignedSlots aligned = align_slots(std::array{2, 0, 2, 1}, 4, 2);
  EXPECT_THAT(aligned.slots, ElementsAre(1, 4, 3, 4, 0, 2, 4, 4));
  EXPECT_THAT(aligned.experts, ElementsAre(0, 1, 2, -1));
  EXPECT_EQ(aligned.used, 6);
}

}  // namespace
}  // namespace moejit::tuning
