// The inputs on which MoE libraries are known to go wrong.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/cases/table.hpp"
#include "tests/cases/weights.hpp"

namespace moejit::cases {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::Pointwise;

constexpr int failure_tokens = 8;

void expect_choice(const Call& result, const std::vector<double>& ids, const std::vector<double>& weights) {
  EXPECT_EQ(result.chosen_ids.row(0), ids);
  EXPECT_THAT(result.chosen_weights.row(0), Pointwise(DoubleNear(1e-3), weights));
}

/// Gives every expert this gate and this up, and an output that is `down` times the activation.
Call constant_experts(const Layer& layer, double gate, double up, double down, const std::vector<double>& weights) {
  Call call = layer.call(4, {.supplied_ids = true});
  call.weights.fill_rows(weights);
  call.input.fill_rows({gate, up});
  set_weights(call, Gemm::gate_up, [](const Position& at) { return at.k == at.half ? 1 : 0; });
  set_weights(call, Gemm::down, [&](const Position& at) { return at.k == 0 ? down : 0; });
  return call;
}

void add_arithmetic_cases(Table& table) {
  Spec spec{.experts = 4, .top_k = 2, .hidden = 128, .intermediate = 128, .routed_scale = 2.5F};
  spec.activation = Activation::swiglu_clamp;
  spec.activation_limit = 10;
  table.add("RoutedScaleRenormalized", spec, failure_tokens, each_family, check_routed_scale);
  table.add("Clamp", spec, failure_tokens, each_family, check_clamp);

  spec.renormalize = false;
  spec.activation = Activation::swiglu;
  spec.activation_limit = Spec{}.activation_limit;
  spec.dtype = DType::fp16;
  table.add("RoutedScale", spec, failure_tokens, each_family, check_routed_scale);
  table.add("ExpertOutputPastFp16", spec, failure_tokens, each_family, [](const Layer& layer) {
    EXPECT_THAT(layer.check(constant_experts(layer, 20, 50, 100, {0.1, 0})).output.row(0), Each(DoubleNear(1e4, 10)));
  });
}

void check_tiny_scores(const Layer& layer) {
  for (const double logit : {-200, -50}) {
    Call call = layer.call(4);
    call.logits.fill_rows({logit});
    // At -200 the scores, and so the row, are too small for fp32: only the weights can be compared.
    const Call result = layer.check(call, logit == -200 ? std::set{0, 1, 2, 3} : std::set<int>{});
    const double score = std::exp(logit);
    EXPECT_THAT(result.chosen_weights.row(0), Each(DoubleNear(score / (2 * score + 1e-20), 1e-5)));
    EXPECT_THAT(result.output.row(0), Each(DoubleNear(0, 1)));
  }
}

void add_group_cases(Table& table) {
  Spec spec = plain;
  spec.router = Router::sigmoid_grouped;
  spec.groups = 2;
  table.add("BiasOnlySelects", spec, failure_tokens, each_family, [](const Layer& layer) {
    Call call = layer.call(4);
    call.logits.fill_rows({0});
    call.selection_bias.set_row(0, {-1, -1.1, -1.2, -1.3, -2, -2, -2, -2});
    expect_choice(layer.check(call), {0, 1}, {0.5, 0.5});
  });
  table.add("TinyScores", spec, failure_tokens, each_family, check_tiny_scores);

  spec.router = Router::softmax_group_max;
  spec.groups = 8;
  spec.top_groups = 2;
  table.add("GroupsOfOne", spec, failure_tokens, {few, stream}, [](const Layer& layer) { layer.check(layer.call(4)); });
}

void check_invalid_ids(const Layer& layer) {
  const std::vector<std::vector<double>> rows{{-1, 3}, {-1, -1}, {8, 0}, {2, 2}, {0x1p32 + 1, 7}, {-0x1p63, 0x1p31}};
  for (std::size_t first = 0; first < rows.size(); first += layer.max_tokens) {
    Call call = layer.call(6, {.integers = DType::int64, .supplied_ids = true});
    call.ids.fill([&](int row, int slot) { return rows[(first + row) % rows.size()][slot]; });
    call.weights.fill([&](int row, int slot) {
      const double id = call.ids.get(row, slot);
      return id >= 0 && id < call.spec.experts ? 0.5 : NAN;
    });
    layer.check(call);
  }
}

void check_no_local_expert(const Layer& layer) {
  Call call = layer.call(4);
  call.expert_map.set_row(0, {-1, 0, 1, 2, 3, 4, -9, 1 << 30});
  call.logits.fill_rows({5, 0, 0, 0, 0, 3, 0, 4});
  EXPECT_THAT(layer.check(call).output.row(0), Each(0));
}

void add_empty_work_cases(Table& table) {
  Spec mapped = plain;
  mapped.local_experts = 4;
  mapped.expert_map = true;
  table.add("InvalidIds", plain, plain_tokens, each_family, check_invalid_ids);
  table.add("InvalidIdsWithMap", mapped, failure_tokens, each_family, check_invalid_ids);
  table.add("NoLocalExpert", mapped, failure_tokens, each_family, check_no_local_expert);
  table.add("BadRows", {.experts = 128, .top_k = 8, .hidden = 64, .intermediate = 32}, failure_tokens, each_family,
            check_bad_rows_harm_only_themselves);
}

void check_last_expert_is_chosen(const Layer& layer) {
  Call call = layer.call(3);
  const int last = call.spec.experts - 1;
  call.logits = Tensor(DType::fp32, call.input.rows, call.spec.experts, 4);
  call.logits.fill([&](int row, int id) { return id == last ? 2 : std::sin(id * (row + 1)); });
  EXPECT_EQ(layer.check(call).chosen_ids.get(0, 0), last);
}

void add_odd_shape_cases(Table& table) {
  constexpr std::pair<int, int> experts_and_top_k[] = {{1, 1},    {32, 32},  {60, 10},   {257, 1},
                                                       {384, 22}, {512, 10}, {1025, 22}, {2048, 32}};
  for (const auto& [experts, top_k] : experts_and_top_k) {
    // wgmma sorts with the same kernels as stream, so it only takes the extremes.
    table.add(fmt::format("Experts{}Top{}", experts, top_k),
              {.experts = experts, .top_k = top_k, .hidden = 64, .intermediate = 16}, failure_tokens,
              experts == 1 || experts == 2048 ? each_family : std::vector{few, stream}, check_last_expert_is_chosen);
  }
  const auto check = [](const Layer& layer) { layer.check(layer.call(layer.max_tokens)); };
  for (const int width : {232, 704}) {
    table.add(fmt::format("Intermediate{}", width), {.experts = 8, .top_k = 2, .hidden = 128, .intermediate = width}, 4,
              each_family, check);
  }
  table.add("Narrowest", {.experts = 3, .top_k = 2, .hidden = 8, .intermediate = 8, .dtype = DType::fp16}, 20,
            each_family, check);
}

}  // namespace

void check_routed_scale(const Layer& layer) {
  Call call = layer.call(4);
  call.logits.fill_rows({2, 1, 0, -1});
  expect_choice(layer.check(call), {0, 1},
                call.spec.renormalize ? std::vector{1.828, 0.672} : std::vector{1.610, 0.592});
}

void check_clamp(const Layer& layer) {
  EXPECT_THAT(layer.check(constant_experts(layer, 20, -20, 1, {1, 0})).output.row(0), Each(DoubleNear(-100, 0.5)));
}

void check_bad_rows_harm_only_themselves(const Layer& layer) {
  Call call = layer.call(failure_tokens, {.seed = 7});
  const int tokens = call.input.rows;
  const int good_rows = std::min(3, tokens / 2);
  const Call clean = layer.run(call);
  const std::vector<double> bad_values{NAN, INFINITY, -INFINITY};
  std::set<int> bad_rows;
  for (int row = good_rows; row < tokens; ++row) {
    bad_rows.insert(row);
    const std::size_t kind = row - good_rows;
    for (Tensor* tensor : {&call.input, &call.input_scales, &call.logits}) {
      if (tensor->bytes.empty()) continue;
      if (kind < bad_values.size()) tensor->set_row(row, {bad_values[kind]});
      if (kind >= bad_values.size()) tensor->set(row, row % tensor->columns, row % 2 == 0 ? NAN : -NAN);
    }
  }
  const Call result = layer.check(call, bad_rows);
  expect_same_bits(result.output, clean.output, good_rows);
  for (const int row : bad_rows) {
    const std::vector<double> ids = result.chosen_ids.row(row);
    const std::set<double> distinct(ids.begin(), ids.end());
    EXPECT_TRUE(distinct.size() == ids.size() && *distinct.begin() >= 0 && *distinct.rbegin() < call.spec.experts)
        << fmt::format("row {} chose {}", row, ids);
  }
}

void add_failure_cases(Table& table) {
  add_arithmetic_cases(table);
  add_group_cases(table);
  add_empty_work_cases(table);
  add_odd_shape_cases(table);
}

}  // namespace moejit::cases
