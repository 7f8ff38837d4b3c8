#include "tuning/problem.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "runtime/bind.hpp"
#include "tuning/random_routing.hpp"
#include "tuning/sample.hpp"

namespace moejit::tuning {
namespace {

using device::u16;

constexpr int vocabulary = 4096;
constexpr int most_draws = 64;
constexpr int most_block_rows = 1024;
constexpr int most_counted_tokens = 2048;  // By then only an expert that is almost never chosen can be missing

std::vector<float> normal_values(int count, double mean, double deviation, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(normal(random));
  return values;
}

void check_options(const Spec& spec, const ProblemOptions& options) {
  const bool takes_blocks = spec.gemm_only && spec.layout == Layout::tokens;
  if (options.block_rows < 0 || options.block_rows > (takes_blocks ? most_block_rows : 0)) {
    throw Failure(Fault::invalid_argument,
                  "blocks of {} rows were asked for; they need gemm_only in the tokens layout, and 1 to {} rows",
                  options.block_rows, most_block_rows);
  }
  if (options.choices < 1 || options.choices > (spec.layout == Layout::tokens ? 1 : codegen::local_experts(spec))) {
    throw Failure(Fault::invalid_argument,
                  "choices is {}; it needs the sorted or batched layout, and must be from 1 to the {} local experts",
                  options.choices, codegen::local_experts(spec));
  }
  const std::vector<double>& shares = options.expert_shares;
  const auto is_share = [](double share) { return share >= 0 && std::isfinite(share); };
  if (!shares.empty() && (std::ssize(shares) != spec.experts || !std::ranges::all_of(shares, is_share))) {
    throw Failure(Fault::invalid_argument, "{} expert shares were given; give {}, all finite and none negative",
                  shares.size(), spec.experts);
  }
}

template <class T>
T* row_of(const device::Table& table, std::size_t row) {
  return table.data == nullptr ? nullptr : static_cast<T*>(table.data) + row * table.stride;
}

}  // namespace

template <class T>
T* Problem::allocate(std::size_t count) {
  return buffers_.emplace_back(count * sizeof(T)).template data<T>();
}

template <class T>
T* Problem::upload(const std::vector<T>& values) {
  T* data = allocate<T>(values.size());
  probe_.stream().copy(data, values.data(), values.size() * sizeof(T));
  return data;
}

u16* Problem::random_tensor(std::size_t count, double deviation) {
  u16* data = allocate<u16>(count);
  probe_.fill_normal({data, count}, spec_.dtype, 1000 + buffers_.size(), deviation);
  return data;
}

float* Problem::random_scales(std::size_t count, double mean) {
  auto* data = allocate<float>(count);
  probe_.fill_scales({data, count}, 1000 + buffers_.size(), mean);
  return data;
}

Problem::Problem(const Probe& probe, const Spec& spec, const ProblemOptions& options)
    : probe_(probe), spec_(spec), options_(options) {
  codegen::check_buildable(spec, options.max_tokens);
  check_options(spec, options);
  // The first call has max_tokens rows to itself, and the others' follow.
  std::size_t later_rows = 0;
  for (const int most : {16, 1024, options.max_tokens}) {
    const int tokens = std::min(most, options.max_tokens);
    later_rows = std::max(later_rows, std::size_t{1} * (call_count(tokens) - 1) * tokens);
  }
  workspace_ = runtime::DeviceBuffer(codegen::workspace_bytes(spec, options.max_tokens));
  make_rows(options.max_tokens + later_rows);
  make_router(options.max_tokens + later_rows);
  make_side_tensors();
  weights_ = options.weights_from != nullptr ? options.weights_from->weights_
                                             : std::make_shared<const RandomWeights>(probe, spec, call_count(1));
  probe_.stream().synchronize();
}

void Problem::make_rows(std::size_t rows) {
  const DType bytes = runtime::weight_dtype(spec_);
  const double input_scale = 1 / Probe::byte_deviation(bytes);
  if (spec_.quantized_input) {
    first_call_.input = {allocate<u16>(rows * spec_.hidden / 2), spec_.hidden / 2};
    probe_.fill_bytes({buffers_.back().data<device::u8>(), rows * spec_.hidden}, bytes, 7);
  } else {
    first_call_.input = {random_tensor(rows * spec_.hidden, 1), spec_.hidden};
  }
  if (spec_.static_scales) {
    // Activations have long tails, and int8's even steps are too coarse for all of them.
    first_call_.input_scale = upload(std::vector{static_cast<float>(input_scale)});
    const float activation_scale = bytes == DType::int8 ? 7.0F / 127 : 16.0F / 448;
    if (!spec_.gemm_only) first_call_.activation_scale = upload(std::vector{activation_scale});
  } else if (spec_.quantized_input) {
    const int blocks = runtime::input_scale_columns(spec_);
    first_call_.input_scales = {random_scales(rows * blocks, input_scale), blocks, device::Type::fp32};
  }
  // The check looks at one row past the end.
  const int width = reference::output_width(spec_);
  first_call_.output = {allocate<u16>((rows * reference::output_height(spec_, 1) + 1) * width), width};
  if (options_.residual && spec_.layout == Layout::tokens && !spec_.gemm_only)
    first_call_.residual = {random_tensor(rows * spec_.hidden, 0.5), spec_.hidden};
}

void Problem::make_router(std::size_t rows) {
  const int experts = spec_.experts;
  const auto floats = spec_.dtype;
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
    first_call_.weights = {random_tensor(rows * spec_.top_k, 1 / std::sqrt(spec_.top_k)), spec_.top_k, floats};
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
    first_call_.logits = {allocate<u16>(rows * experts), experts, floats};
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

void Problem::make_side_tensors() {
  const std::size_t experts = codegen::local_experts(spec_);
  const std::size_t hidden = spec_.hidden;
  const std::size_t halves = codegen::is_gated(spec_) ? 2 : 1;
  if (spec_.gate_up_bias) first_call_.gate_up_bias = random_tensor(experts * halves * spec_.intermediate, 0.5);
  if (spec_.down_bias) first_call_.down_bias = random_tensor(experts * hidden, 0.5);
  if (spec_.shared_gate) first_call_.shared_gate = random_tensor(hidden, 1 / std::sqrt(hidden));
  if (spec_.smoothing) first_call_.smoothing = random_scales(experts * spec_.intermediate, 1);
  if (spec_.act_order) first_call_.input_order = upload(random_ids(experts, spec_.hidden, spec_.hidden, 8));
  if (spec_.indexed_groups) {
    std::vector<int> index = random_ids(experts * hidden, 1, RandomWeights::groups(spec_), 9);
    for (std::size_t expert = 0; expert < experts; ++expert) {
      std::ranges::sort(std::span(index).subspan(expert * hidden, hidden));
    }
    first_call_.group_terms.index = upload(index);
  }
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

std::vector<device::Args> Problem::calls(int tokens) {
  std::vector<device::Args> calls = calls_without_blocks(tokens);
  if (options_.block_rows > 0) list_in_blocks(calls);
  return calls;
}

std::vector<device::Args> Problem::calls_without_blocks(int tokens) {
  const int experts = codegen::local_experts(spec_);
  const int unit = spec_.layout == Layout::batched ? experts : 1;
  if (tokens < unit || tokens > options_.max_tokens) {
    throw Failure(Fault::invalid_argument, "tokens is {}; it must be at least {} in this layout, and at most {}",
                  tokens, unit, options_.max_tokens);
  }
  std::vector<device::Args> calls(call_count(tokens), first_call_);
  for (std::size_t call = 0; call < calls.size(); ++call) {
    device::Args& args = calls[call];
    args.tokens = tokens / unit * unit;
    if (spec_.layout == Layout::batched) args.batch_rows = tokens / unit;
    if (spec_.layout != Layout::tokens) args.counts = counts(tokens).on_device + call * experts;

    const std::size_t row = call == 0 ? 0 : options_.max_tokens + (call - 1) * tokens;
    for (device::Table* table : {&args.logits, &args.weights}) table->data = row_of<u16>(*table, row);
    for (device::Table* table : {&args.ids, &args.token_ids}) table->data = row_of<int>(*table, row);
    for (device::Rows* rows : {&args.input, &args.residual}) {
      if (rows->data != nullptr) rows->data += row * rows->stride;
    }
    args.output.data += row * reference::output_height(spec_, 1) * args.output.stride;
    args.input_scales.data = row_of<float>(args.input_scales, row);
    weights_->point_at(static_cast<int>(call), args);
  }
  return calls;
}

std::vector<bool> Problem::live_rows(int tokens) {
  const device::Args args = calls_without_blocks(tokens).front();
  std::vector<bool> live(reference::output_height(spec_, args.tokens), spec_.layout != Layout::batched);
  if (spec_.layout != Layout::batched) return live;
  const std::vector<int>& values = counts(tokens).values;
  for (int row = 0; row < args.tokens; ++row) live[row] = row % args.batch_rows < values[row / args.batch_rows];
  return live;
}

double Problem::row_bytes(int tokens) {
  const auto output_rows = static_cast<double>(std::ranges::count(live_rows(tokens), true));
  const double input_rows = output_rows / reference::output_height(spec_, 1);
  return input_rows * spec_.hidden * (spec_.quantized_input ? 1 : 2) + output_rows * reference::output_width(spec_) * 2;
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
