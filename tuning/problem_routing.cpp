// The part of a Problem that decides which experts its rows go to.
#include <algorithm>
#include <cmath>
#include <random>

#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "tuning/problem.hpp"
#include "tuning/random_routing.hpp"
#include "tuning/sample.hpp"

namespace moejit::tuning {
namespace {

using device::u16;

constexpr int vocabulary = 4096;
constexpr int most_draws = 64;
constexpr int most_counted_tokens = 2048;  // By then only an expert that is almost never chosen can be missing

std::vector<float> normal_values(int count, double mean, double deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(normal(random));
  return values;
}

}  // namespace

void Problem::make_router(std::size_t rows) {
  const int experts = spec_.experts;
  std::vector<float> mean_logits = options_.skewed ? normal_values(experts, 0, 1, 1) : std::vector<float>(experts);
  shares_ = options_.expert_shares;
  if (shares_.empty() && options_.skewed) {
    for (const float logit : mean_logits) shares_.push_back(std::exp(logit));
  }

  local_index_.assign(experts, -1);
  const std::vector<int> shuffled = random_ids(1, experts, experts, 2);
  for (int local = 0; local < codegen::local_experts(spec_); ++local) {
    local_index_[spec_.expert_map ? shuffled[local] : spec_.first_expert + local] = local;
  }
  if (spec_.expert_map) first_call_.expert_map = upload(local_index_);

  if (options_.supplied_routing) {
    first_call_.weights = {random_tensor(rows * spec_.top_k, 1 / std::sqrt(spec_.top_k)), spec_.top_k, spec_.dtype};
  }
  if (spec_.layout != Layout::tokens) {
    if (shares_.empty()) return;
    shares_.erase(shares_.begin(), shares_.begin() + spec_.first_expert);
    shares_.resize(codegen::local_experts(spec_));
    return;
  }

  if (options_.supplied_routing || spec_.gemm_only) {
    first_call_.ids = {allocate<int>(rows * spec_.top_k), spec_.top_k, device::Type::int32};
  } else {
    first_call_.logits = {allocate<u16>(rows * experts), experts, spec_.dtype};
    if (!options_.expert_shares.empty()) mean_logits = mean_logits_for(shares_, spec_.top_k);
    device_popularity_ = runtime::DeviceBuffer(experts * sizeof(float));
    probe_.stream().copy(device_popularity_.data(), mean_logits.data(), device_popularity_.size());
    if (codegen::uses_selection_bias(spec_)) {
      // Enough to change some choices, and too little to make the routing uneven.
      selection_bias_ = normal_values(experts, 0, spec_.router == Router::softmax_bias ? 0.3 / experts : 0.01, 3);
      first_call_.selection_bias = {upload(selection_bias_), experts, device::Type::fp32};
    }
    if (spec_.router == Router::gemma4) {
      first_call_.expert_scales = {upload(normal_values(experts, 1, 0.2, 4)), experts, device::Type::fp32};
    }
    if (spec_.hash_routing) {
      first_call_.token_ids = {allocate<int>(rows), 1, device::Type::int32};
      first_call_.hash_table = {upload(random_ids(vocabulary, spec_.top_k, experts, 5, shares_)), spec_.top_k,
                                device::Type::int32};
      first_call_.vocabulary = vocabulary;
    }
  }
  draw_routing(0, rows, 6);
}

void Problem::draw_routing(std::size_t first_row, std::size_t rows, std::uint64_t seed) {
  if (u16* logits = row_of<u16>(first_call_.logits, first_row)) {
    probe_.fill_normal({logits, rows * spec_.experts}, spec_.dtype, seed, 1, device_popularity_);
  }
  const auto draw_ids = [&](const device::Table& table, int among, std::span<const double> shares) {
    if (table.data == nullptr) return;
    const std::vector<int> ids = random_ids(rows, static_cast<int>(table.stride), among, seed, shares);
    probe_.stream().copy(row_of<int>(table, first_row), ids.data(), ids.size() * sizeof(int));
  };
  draw_ids(first_call_.ids, spec_.experts, shares_);
  draw_ids(first_call_.token_ids, vocabulary, {});
}

void Problem::draw_counts(Counts& counts, int tokens, int first_call, std::uint64_t seed) {
  const int experts = codegen::local_experts(spec_);
  // An engine's batched buffers are seldom full; these are about half full.
  const bool batched = spec_.layout == Layout::batched;
  const int room = batched ? tokens / experts : tokens;
  const int rows = batched ? (room * experts + 1) / 2 : tokens;
  for (int call = first_call; call < call_count(tokens); ++call) {
    const std::span values = std::span(counts.values).subspan(std::size_t{1} * call * experts, experts);
    const std::vector<int> ids =
        random_ids(codegen::ceil_div(rows, options_.choices), options_.choices, experts, seed << 8 | call, shares_);
    std::ranges::fill(values, 0);
    for (const int id : std::span(ids).first(rows)) values[id] = std::min(values[id] + 1, room);
  }
  probe_.stream().copy(counts.on_device, counts.values.data(), counts.values.size() * sizeof(int));
}

Problem::Counts& Problem::counts(int tokens) {
  Counts& counts = counts_[tokens];
  if (counts.on_device != nullptr) return counts;
  counts.values.resize(std::size_t{1} * call_count(tokens) * codegen::local_experts(spec_));
  counts.on_device = allocate<int>(counts.values.size());
  draw_counts(counts, tokens, 0, tokens);
  return counts;
}

std::vector<int> Problem::local_ids(const device::Args& args) const {
  std::vector<int> ids(std::size_t{1} * args.tokens * spec_.top_k);
  probe_.stream().copy(ids.data(), args.ids.data, ids.size() * sizeof(int));
  for (int& id : ids) id = local_index_[id];
  return ids;
}

void Problem::list_in_blocks(std::vector<device::Args>& calls) {
  for (std::size_t call = 0; call < calls.size(); ++call) {
    device::Args& args = calls[call];
    const AlignedSlots aligned = align_slots(local_ids(args), codegen::local_experts(spec_), options_.block_rows);
    std::vector<int> words = aligned.slots;
    words.insert(words.end(), aligned.experts.begin(), aligned.experts.end());
    words.push_back(aligned.used);
    words.resize(codegen::ceil_div<std::size_t>(words.size(), 4) * 4);
    const std::size_t bytes = words.size() * sizeof(int);
    int* slots = blocks_.try_emplace(args.tokens, calls.size() * bytes).first->second.data<int>() + call * words.size();
    probe_.stream().copy(slots, words.data(), bytes);
    const int* experts = slots + aligned.slots.size();
    args.blocks = {slots, experts, experts + aligned.experts.size(), static_cast<int>(aligned.slots.size()),
                   options_.block_rows};
    args.ids = {};
    args.expert_map = nullptr;
  }
}

double Problem::distinct_experts(int tokens, std::size_t first_calls) {
  std::vector<device::Args> all = calls_without_blocks(tokens);
  all.resize(std::min(all.size(), first_calls));
  if (spec_.layout != Layout::tokens) {
    const std::span values = std::span(counts(tokens).values).first(all.size() * codegen::local_experts(spec_));
    const auto used = std::ranges::count_if(values, [](int count) { return count > 0; });
    return static_cast<double>(used) / static_cast<double>(all.size());
  }
  double total = 0;
  for (const device::Args& args : all) {
    std::vector<bool> seen(codegen::local_experts(spec_));
    int used = 0;
    for (int token = 0; token < std::min(tokens, most_counted_tokens) && used < std::ssize(seen); ++token) {
      for (const reference::Choice& choice : reference::route(spec_, args, token, probe_.fetch())) {
        const int local = local_index_.at(choice.expert);
        if (local < 0 || seen[local]) continue;
        seen[local] = true;
        ++used;
      }
    }
    total += used;
  }
  return total / static_cast<double>(all.size());
}

double Problem::match_distinct_experts(int tokens, std::optional<double> wanted) {
  if (!shares_.empty() || spec_.layout == Layout::batched || !options_.timed) return distinct_experts(tokens);
  const bool sorted = spec_.layout == Layout::sorted;
  const double choices = sorted ? options_.choices : spec_.top_k;
  const double never_chosen = std::pow(1 - choices / (sorted ? codegen::local_experts(spec_) : spec_.experts),
                                       sorted ? tokens / choices : tokens);
  const double goal = wanted.value_or(codegen::local_experts(spec_) * (1 - never_chosen));
  const auto draw = [&](int number) {
    if (sorted) {
      draw_counts(counts(tokens), tokens, 1, codegen::max_plan_tokens + 1 + number);
    } else {
      draw_routing(options_.max_tokens, std::size_t{1} * (call_count(tokens) - 1) * tokens, 3000 + number);
    }
    return distinct_experts(tokens);
  };
  std::pair closest(HUGE_VAL, 0);
  for (int number = 0; number < most_draws; ++number) {
    const double mean = draw(number);
    if (std::abs(mean - goal) <= 0.01 * goal) return mean;
    closest = std::min(closest, {std::abs(mean - goal), number});
  }
  return draw(closest.second);
}

void Problem::avoid_near_ties(std::span<const int> rows) {
  if (first_call_.logits.data == nullptr || (selection_bias_.empty() && spec_.router != Router::sparsemixer)) return;
  std::vector<u16> logits(spec_.experts);
  for (const int row : rows) {
    for (int number = 1; number <= most_draws; ++number) {
      probe_.stream().copy(logits.data(), row_of<u16>(first_call_.logits, row), logits.size() * sizeof(u16));
      if (!is_near_tie(spec_, logits, selection_bias_)) break;
      draw_routing(row, 1, std::uint64_t{1} * number << 32 | row);
    }
  }
}

}  // namespace moejit::tuning
