#include "tuning/problem.hpp"

#include <algorithm>
#include <cmath>

#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "runtime/shapes.hpp"
#include "tuning/random_routing.hpp"

namespace moejit::tuning {
namespace {

using device::u16;

constexpr int most_block_rows = 1024;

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

}  // namespace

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
  // The first call has max_tokens rows to itself, and the others' follow. Those are most at a step of calls_per_graph.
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

}  // namespace moejit::tuning
