#include "tuning/random_routing.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "codegen/spec.hpp"

namespace moejit::tuning {
namespace {

/// The chance that a token's `count` choices include each expert.
std::vector<double> chances_of(std::span<const double> shares, int count) {
  // The floor serves when fewer experts have a share than a token chooses.
  const double peak = std::ranges::max(shares);
  std::vector<double> chances;
  for (const double share : shares) chances.push_back((peak > 0 ? share / peak : 0) + 1e-9);
  std::vector<double> ascending = chances;
  std::ranges::sort(ascending);
  double factor = 0;
  for (int left = count; left > 0; --left, ascending.pop_back()) {
    factor = left / std::reduce(ascending.begin(), ascending.end());
    if (factor * ascending.back() <= 1) break;
  }
  for (double& chance : chances) chance = std::min(factor * chance, 1.0);
  return chances;
}

/// Systematic sampling: with the chances laid end to end, a row takes the experts under points that are 1 apart.
void draw_by_chance(std::span<int> ids, int count, std::vector<double> ends, std::mt19937_64& random) {
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  const auto experts = static_cast<int>(ends.size());
  for (std::size_t first = 0; first < ids.size(); first += count) {
    const double start = std::uniform_real_distribution()(random);
    for (int place = 0, id = -1; place < count; ++place) {
      const auto under = static_cast<int>(std::ranges::upper_bound(ends, start + place) - ends.begin());
      ids[first + place] = id = std::clamp(under, id + 1, experts - count + place);
    }
  }
}

double log_odds(double chance) {
  constexpr double least = 1e-6;
  return std::log((chance + least) / (1 - chance + least));
}

}  // namespace

std::vector<int> random_ids(std::size_t rows, int count, int experts, std::uint64_t seed,
                            std::span<const double> shares) {
  std::mt19937_64 random(seed);
  std::vector<int> ids(rows * count);
  if (!shares.empty()) {
    draw_by_chance(ids, count, chances_of(shares, count), random);
    return ids;
  }
  std::vector<int> deck(experts);
  std::iota(deck.begin(), deck.end(), 0);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::size_t place = i % count;
    std::swap(deck[place], deck[place + random() % (experts - place)]);
    ids[i] = deck[place];
  }
  return ids;
}

std::vector<float> mean_logits_for(std::span<const double> shares, int top_k) {
  constexpr int rounds = 24;
  constexpr int logits_per_round = 1 << 15;
  const auto experts = static_cast<int>(shares.size());
  std::vector<float> means(experts);
  if (top_k == experts) return means;
  const std::vector<double> wanted = chances_of(shares, top_k);
  const int tokens = logits_per_round / experts;
  std::mt19937 random(experts);
  std::normal_distribution<float> noise;
  std::vector<float> logits(experts);
  for (int round = 0; round < rounds; ++round) {
    // An expert is chosen if it beats the k-th of the others. Summing that chance, not the outcome, needs few tokens.
    std::vector<double> chances(experts);
    for (int token = 0; token < tokens; ++token) {
      for (int id = 0; id < experts; ++id) logits[id] = means[id] + noise(random);
      std::vector<float> ranked(top_k + 1);
      std::ranges::partial_sort_copy(logits, ranked, std::greater{});
      for (int id = 0; id < experts; ++id) {
        const float rival = ranked[logits[id] > ranked[top_k] ? top_k : top_k - 1];
        chances[id] += std::erfc((rival - means[id]) / std::numbers::sqrt2) / 2 / tokens;
      }
    }
    for (int id = 0; id < experts; ++id) {
      means[id] += static_cast<float>((log_odds(wanted[id]) - log_odds(chances[id])) / 5);
    }
  }
  return means;
}

AlignedSlots align_slots(std::span<const int> ids, int experts, int block_rows) {
  const auto slots = static_cast<int>(ids.size());
  const int entries = slots + experts * (block_rows - 1);
  AlignedSlots aligned{std::vector(entries, slots), std::vector(codegen::ceil_div(entries, block_rows), -1)};
  std::vector<std::vector<int>> lists(experts);
  for (int slot = 0; slot < slots; ++slot) {
    if (ids[slot] >= 0) lists[ids[slot]].push_back(slot);
  }
  for (int expert = 0; expert < experts; ++expert) {
    const int blocks = codegen::ceil_div(static_cast<int>(lists[expert].size()), block_rows);
    std::ranges::copy(lists[expert], aligned.slots.begin() + aligned.used);
    std::fill_n(aligned.experts.begin() + aligned.used / block_rows, blocks, expert);
    aligned.used += blocks * block_rows;
  }
  return aligned;
}

}  // namespace moejit::tuning
