// Times the stand-alone ops by the method of docs/benchmark.md, beside vLLM's recorded times on an H100.
// With the argument "all" it adds other sizes, types and skewed ids.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "codegen/names.hpp"
#include "moejit/ops.hpp"
#include "reference/number.hpp"
#include "runtime/tensor_check.hpp"
#include "tuning/timing.hpp"

namespace {

using namespace moejit;
using enum DType;

constexpr std::array recorded_tokens{1, 16, 256, 1024, 4096, 16384};
constexpr std::array other_tokens{4, 64, 129, 513, 1025, 1500, 2049, 3000, 8192, 65536};

struct Row {
  OpKind kind;
  Spec spec;
  std::array<double, recorded_tokens.size()> vllm_us{};
  DType logits = bf16;
  bool skewed = false;  ///< Every token chooses the same experts
};

constexpr Spec model(int experts, int top_k, Router router = Router::softmax) {
  const int groups = router == Router::sigmoid_grouped ? 8 : 1;
  return {.experts = experts,
          .top_k = top_k,
          .hidden = 2048,
          .intermediate = 512,
          .router = router,
          .groups = groups,
          .top_groups = (groups + 1) / 2};
}

constexpr Row recorded_rows[] = {{OpKind::top_k, model(256, 8), {3.9, 4.4, 4.8, 5.6, 11.1, 33.6}},
                                 {OpKind::top_k, model(128, 8), {3.8, 3.9, 4.4, 4.5, 6.6, 17.2}},
                                 {OpKind::top_k, model(8, 2), {1.8, 1.9, 2.2, 2.3, 2.9, 3.4}},
                                 {OpKind::align, model(256, 8), {4.2, 4.6, 5.7, 8.2, 14.9, 45.5}},
                                 {OpKind::align, model(128, 8), {4.4, 4.5, 5.5, 7.6, 17.0, 53.7}},
                                 {OpKind::align, model(8, 2), {3.2, 3.2, 7.8, 5.5, 8.0, 16.8}},
                                 {OpKind::sum, model(256, 8), {1.5, 1.8, 4.9, 14.1, 51.4, 195.9}}};

constexpr Row other_rows[] = {{OpKind::top_k, model(256, 8), {}, fp32},
                              {OpKind::top_k, model(128, 8), {}, fp32},
                              {OpKind::top_k, model(512, 10)},
                              {OpKind::top_k, model(256, 8, Router::sigmoid_grouped), {}, fp32},
                              {OpKind::align, model(256, 8), {}, bf16, true},
                              {OpKind::align, model(512, 10)},
                              {OpKind::token_index, model(256, 8)},
                              {OpKind::expand, model(256, 8)},
                              {OpKind::activation, model(256, 8)}};

/// Gives each call tensors of its own.
class Arena {
 public:
  explicit Arena(const runtime::Stream& stream) : stream_(stream) {
    std::normal_distribution<float> normal;
    for (float& value : singles_) value = normal(random_);
    std::ranges::transform(singles_, halves_.begin(), [](float value) { return reference::to_bits(value, bf16); });
  }

  void clear() { used_ = 0; }

  Tensor empty(DType dtype, std::initializer_list<std::int64_t> shape) {
    void* data = memory_.data<char>() + used_;
    used_ += (bytes_of(dtype, shape) + 511) / 512 * 512;
    if (used_ > memory_.size()) throw std::length_error("the benchmark's tensors do not fit its memory");
    return tensor(data, dtype, shape);
  }

  /// Standard normal values, from a random place in a pool that large tensors repeat.
  Tensor normal(DType dtype, std::initializer_list<std::int64_t> shape) {
    const Tensor result = empty(dtype, shape);
    auto* data = static_cast<char*>(result.data);
    const std::size_t bytes = bytes_of(dtype, shape);
    const std::size_t start = random_() % pool;
    const void* source = dtype == fp32 ? static_cast<void*>(&singles_[start]) : &halves_[start];
    std::size_t filled = std::min<std::size_t>(bytes, pool * runtime::size_of(dtype));
    stream_.copy(data, source, filled);
    for (; filled < bytes; filled *= 2) stream_.copy(data + filled, data, std::min(filled, bytes - filled));
    return result;
  }

  /// Each row has distinct values below `count`.
  Tensor choices(int rows, int columns, int count) {
    std::vector<int> deck(count), values;
    std::iota(deck.begin(), deck.end(), 0);
    for (int i = 0; i < rows * columns; ++i) {
      std::swap(deck[i % columns], deck[i % columns + random_() % (count - i % columns)]);
      values.push_back(deck[i % columns]);
    }
    const Tensor result = empty(int32, {rows, columns});
    stream_.copy(result.data, values.data(), sizeof(int) * values.size());
    return result;
  }

 private:
  static constexpr std::size_t pool = 1 << 19;

  static std::size_t bytes_of(DType dtype, std::initializer_list<std::int64_t> shape) {
    return std::accumulate(shape.begin(), shape.end(), runtime::size_of(dtype), std::multiplies{});
  }

  const runtime::Stream& stream_;
  runtime::DeviceBuffer memory_{std::size_t{10} << 30};
  std::size_t used_ = 0;
  std::minstd_rand random_;
  std::vector<float> singles_ = std::vector<float>(2 * pool);
  std::vector<std::uint16_t> halves_ = std::vector<std::uint16_t>(2 * pool);
};

using Enqueue = std::function<void(const Op&, CUstream)>;

Enqueue make_call(const Row& row, int tokens, std::size_t workspace_bytes, Arena& arena) {
  const Spec& spec = row.spec;
  const int k = spec.top_k;
  const int slots = tokens * k;
  const auto bound = [](const auto& args) { return [args](const Op& op, CUstream stream) { op.run(args, stream); }; };
  const auto sort_args = [&](auto args) {
    args.ids = arena.choices(tokens, k, row.skewed ? k : spec.experts);
    args.workspace = arena.empty(uint8, {static_cast<std::int64_t>(workspace_bytes)}).data;
    args.workspace_bytes = workspace_bytes;
    return args;
  };
  switch (row.kind) {
    case OpKind::top_k: {
      TopKArgs args;
      args.logits = arena.normal(row.logits, {tokens, spec.experts});
      if (spec.groups > 1) args.selection_bias = arena.normal(fp32, {spec.experts});
      args.ids = arena.empty(int32, {tokens, k});
      args.weights = arena.empty(fp32, {tokens, k});
      args.slot_numbers = arena.empty(int32, {tokens, k});
      args.choice_major = 1;
      return bound(args);
    }
    case OpKind::align: {
      AlignArgs args = sort_args(AlignArgs());
      args.block_rows = tokens < 1024 ? 16 : 128;
      const int entries = slots + spec.experts * (args.block_rows - 1);
      args.sorted_slots = arena.empty(int32, {entries});
      args.block_experts = arena.empty(int32, {(entries + args.block_rows - 1) / args.block_rows});
      args.used_entries = arena.empty(int32, {1});
      return bound(args);
    }
    case OpKind::token_index: {
      TokenIndexArgs args = sort_args(TokenIndexArgs());
      args.slot_rows = arena.empty(int32, {slots});
      args.row_slots = arena.empty(int32, {slots});
      args.counts = arena.empty(int32, {spec.experts});
      return bound(args);
    }
    case OpKind::expand: {
      ExpandArgs args;
      args.input = arena.normal(bf16, {tokens, spec.hidden});
      args.row_slots = tensor(arena.choices(1, slots, slots).data, int32, {slots});
      args.output = arena.empty(bf16, {slots, spec.hidden});
      return bound(args);
    }
    case OpKind::activation: {
      ActivationArgs args;
      args.input = arena.normal(bf16, {slots, 2 * spec.intermediate});
      args.output = arena.empty(bf16, {slots, spec.intermediate});
      return bound(args);
    }
    default: {
      SumArgs args;
      args.input = arena.normal(bf16, {tokens, k, spec.hidden});
      args.output = arena.empty(bf16, {tokens, spec.hidden});
      return bound(args);
    }
  }
}

void measure(const Row& row, bool all, Arena& arena, const runtime::Stream& stream) {
  constexpr std::array kinds{"top_k", "align", "token_index", "expand", "activation", "sum"};
  const Op op(row.kind, row.spec);
  const std::string label = fmt::format(
      "{},{},{},{}", kinds.at(static_cast<int>(row.kind)), row.spec.experts, row.spec.top_k,
      row.kind == OpKind::top_k ? fmt::format("{} {}", codegen::name_of(row.spec.router), codegen::name_of(row.logits))
      : row.skewed              ? "skewed"
                                : "");
  const auto time_us = [&](int tokens) {
    arena.clear();
    std::vector<Enqueue> calls(tuning::calls_per_graph(tokens));
    for (Enqueue& call : calls) call = make_call(row, tokens, op.workspace_bytes(tokens * row.spec.top_k), arena);
    return tuning::TimedGraph(stream, static_cast<int>(calls.size()), [&](int i) { calls[i](op, stream.get()); })
        .measure_us();
  };
  double log_speedup = 0;
  for (std::size_t i = 0; i < recorded_tokens.size(); ++i) {
    const double us = time_us(recorded_tokens[i]);
    log_speedup += std::log(row.vllm_us[i] / us) / recorded_tokens.size();
    fmt::print("{},{},{:.2f},{}\n", label, recorded_tokens[i], us,
               row.vllm_us[i] > 0 ? fmt::to_string(row.vllm_us[i]) : "");
  }
  if (row.vllm_us[0] > 0) fmt::print("# {:.2f}x vLLM's speed in geometric mean\n", std::exp(log_speedup));
  if (!all) return;
  for (const int tokens : other_tokens) fmt::print("{},{},{:.2f},\n", label, tokens, time_us(tokens));
}

}  // namespace

int main(int count, char** words) try {
  const bool all = count == 2 && std::string_view(words[1]) == "all";
  if (count > 1 && !all) throw std::invalid_argument("usage: ops_bench [all]");
  const runtime::Device device = runtime::open_device(0);
  const runtime::ContextScope scope(device);
  const runtime::Stream stream;
  Arena arena(stream);
  fmt::print("# {}\nop,experts,top_k,variant,tokens,time_us,vllm_h100_us\n", device.name);
  for (const Row& row : recorded_rows) measure(row, all, arena, stream);
  if (!all) return 0;
  for (const Row& row : other_rows) measure(row, all, arena, stream);
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
