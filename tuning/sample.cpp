#include "tuning/sample.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "reference/layer.hpp"

namespace moejit::tuning {
namespace {

// About a hundred times fp32's rounding error in a score of order 1.
constexpr float nudge = 1e-5F;

std::vector<reference::Choice> route_by_id(const Spec& spec, std::vector<std::uint16_t> logits,
                                           std::vector<float> bias) {
  device::Args args{};
  args.tokens = 1;
  args.logits = {logits.data(), spec.experts, spec.dtype};
  if (!bias.empty()) args.selection_bias = {bias.data(), spec.experts, device::Type::fp32};
  auto choices = reference::route(spec, args, 0,
                                  [](void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); });
  std::ranges::sort(choices, {}, &reference::Choice::expert);
  return choices;
}

}  // namespace

std::vector<int> sample_rows(int rows, int count) {
  std::set<int> sample;
  const auto take = [&](int row) {
    if (row >= 0 && row < rows && std::ssize(sample) < count) sample.insert(row);
  };
  take(0);
  take(rows - 1);
  for (auto edge = static_cast<int>(std::bit_floor(static_cast<unsigned>(rows))); edge >= 8; edge /= 2) {
    take(edge - 1);
    take(edge);
  }
  // A prime stride beyond any row count reaches every row once.
  constexpr std::int64_t stride = 2654435761;
  for (std::int64_t step = 1; step < rows && std::ssize(sample) < count; ++step) {
    take(static_cast<int>(step * stride % rows));
  }
  return {sample.begin(), sample.end()};
}

bool is_near_tie(const Spec& spec, std::span<const std::uint16_t> logits, std::span<const float> bias) {
  const std::vector<std::uint16_t> row(logits.begin(), logits.end());
  const std::vector<float> plain_bias(bias.begin(), bias.end());
  const auto plain = route_by_id(spec, row, plain_bias);
  const auto changes = [&](const Spec& nudged_spec, const std::vector<float>& nudged_bias) {
    return !std::ranges::equal(plain, route_by_id(nudged_spec, row, nudged_bias), [](const auto& a, const auto& b) {
      return a.expert == b.expert && std::abs(a.weight - b.weight) <= nudge * std::abs(a.weight);
    });
  };

  for (const float step : {nudge, -nudge}) {
    // Any two experts, or groups, differ in some bit of their ids, so one of these nudges favours either.
    for (std::size_t bit = 1; bit < bias.size(); bit *= 2) {
      std::vector<float> nudged = plain_bias;
      for (std::size_t id = 0; id < nudged.size(); ++id) nudged[id] += (id & bit) != 0 ? step : 0;
      if (changes(spec, nudged)) return true;
    }
    // A ratio of two 16-bit logits can fall right on sparsemixer's threshold.
    Spec nudged = spec;
    nudged.jitter *= 1 + step;
    if (spec.router == Router::sparsemixer && changes(nudged, plain_bias)) return true;
  }
  return false;
}

}  // namespace moejit::tuning
