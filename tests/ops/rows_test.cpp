// Expand, activation and sum, and what every op refuses.
#include "codegen/names.hpp"
#include "reference/ops.hpp"
#include "tests/ops/call.hpp"

namespace moejit::ops::test {
namespace {

using enum DType;

/// Within the type's rounding. `least` allows for terms that cancel.
void expect_row(const Matrix& actual, int row, const Vector& expected, double least, double relative = 0) {
  relative += actual.type == bf16 ? 0x1p-8 : actual.type == fp16 ? 0x1p-11 : 0x1p-18;
  for (int column = 0; column < actual.columns; ++column) {
    ASSERT_NEAR(actual.get(row, column), expected[column], least + relative * std::abs(expected[column]))
        << "row " << row << ", column " << column;
  }
}

struct RowForm {
  DType type;
  int width;
  int shift = 0;
  int padding = 0;
};

constexpr RowForm row_forms[] = {{bf16, 520, 0, 8}, {bf16, 520, 1}, {fp16, 77}, {fp32, 130}};

TEST(Expand, CopiesEachSlotsTokenAndZerosTheRest) {
  for (const auto& [type, width, shift, padding] : {row_forms[0], row_forms[1], RowForm{int8, 33}}) {
    const Matrix input = uniform(type, 5, width, -99, 99);
    const Vector slots{14, 0, 3, -1, 15, 0x1p32, 2};
    Matrix output(type, 7, width, padding);
    Call call;
    ExpandArgs args;
    args.input = call.input(input, shift);
    args.row_slots = flat(call.input(listed(int64, 1, 7, slots)));
    args.output = call.output(output);
    call.run({.top_k = 3, .hidden = width, .dtype = type}, args);
    for (int row = 0; row < 7; ++row) {
      const bool is_slot = slots[row] >= 0 && slots[row] < 15;
      EXPECT_EQ(output.row(row), is_slot ? input.row(static_cast<int>(slots[row]) / 3) : Vector(width));
    }
  }
}

TEST(Activation, EveryKindMatches) {
  for (int i = 0; i < static_cast<int>(Activation::none); ++i) {
    const auto& [type, width, shift, padding] = row_forms[i % 4];
    Spec spec{.intermediate = width, .dtype = type, .activation = static_cast<Activation>(i)};
    spec.interleaved = codegen::is_gated(spec) && i % 2 == 0 && i > 0;
    SCOPED_TRACE(codegen::name_of(spec.activation));
    const Matrix input = normal(type, 5, codegen::is_gated(spec) ? 2 * width : width, 6, padding);
    Matrix output(type, 5, width);
    Call call;
    ActivationArgs args;
    args.input = call.input(input);
    args.output = call.output(output, shift);
    call.run(spec, args);
    // situ uses the hardware's tanh, which is good to 2^-11.
    const bool coarse = spec.activation == Activation::situ;
    for (int row = 0; row < 5; ++row) {
      expect_row(output, row, reference::activate_row(spec, input.row(row)), coarse ? 2e-3 : 2e-6, coarse ? 0x1p-9 : 0);
    }
  }
}

enum SumOption { weighted = 1, masked = 2, by_ids = 4, mapped = 8, gathered = 16, with_residual = 32, in_place = 64 };

void expect_sum(const RowForm& form, int k, int options) {
  SCOPED_TRACE(fmt::format("{} x {}, options {}", k, form.width, options));
  constexpr int tokens = 6;
  const auto has = [&](int option) { return (options & option) != 0; };
  Matrix input = normal(form.type, tokens * k, form.width, 1, form.padding);
  Matrix weights = normal(has(masked) ? fp32 : bf16, tokens, k);
  const Matrix residual = normal(form.type, tokens, form.width);
  const Matrix mask = uniform(int8, tokens, k, 0, 1);
  const Matrix ids = uniform(int64, tokens, k, -1, 4);
  const Matrix map = listed(int32, 1, 4, {0, -1, 1, 2});
  const Matrix rows = uniform(int32, tokens, k, -2, tokens * k + 1);
  const double scale = has(weighted) ? 2.5 : 1;

  std::vector<Vector> expected;
  for (int t = 0; t < tokens; ++t) {
    std::vector<reference::WeightedRow> kept;
    for (int j = 0; j < k; ++j) {
      const auto id = static_cast<int>(ids.get(t, j));
      const int row = has(gathered) ? static_cast<int>(rows.get(t, j)) : t * k + j;
      if ((has(masked) && mask.get(t, j) != 0) || (has(by_ids) && id < 0) || (has(mapped) && (id == 1 || id == 4)) ||
          row < 0 || row >= input.rows) {
        weights.set(t, j, NAN);
        if (!has(gathered)) input.set_row(row, {NAN});
      } else {
        kept.push_back({has(weighted) ? weights.get(t, j) : 1, input.row(row)});
      }
    }
    expected.push_back(
        reference::sum_rows(kept, scale, has(with_residual | in_place) ? residual.row(t) : Vector(form.width)));
  }

  Call call;
  SumArgs args;
  Matrix output = residual;
  args.input = call.input(input, has(with_residual) ? 0 : form.shift);
  if (!has(gathered)) {
    args.input = {
        args.input.data, args.input.dtype, 0, 3, {tokens, k, form.width}, {k * input.stride, input.stride, 1}};
  }
  args.output = has(in_place) ? call.in_place(output) : call.output(output);
  if (has(in_place)) args.residual = args.output;
  if (has(with_residual)) args.residual = call.input(residual, form.shift);
  if (has(weighted)) args.weights = call.input(weights);
  if (has(masked)) args.mask = call.flags(mask);
  if (has(by_ids)) args.ids = call.input(ids);
  if (has(mapped)) args.expert_map = flat(call.input(map));
  if (has(gathered)) args.slot_rows = call.input(rows);
  args.scale = static_cast<float>(scale);
  call.run({.top_k = k, .hidden = form.width, .dtype = form.type}, args);
  for (int t = 0; t < tokens; ++t) expect_row(output, t, expected[t], 1e-5);
}

TEST(Sum, EveryOptionMatches) {
  for (const RowForm& form : row_forms) {
    for (const int options : std::initializer_list<int>{0, weighted | in_place, weighted | masked | with_residual,
                                                        by_ids, by_ids | mapped, weighted | gathered | in_place}) {
      expect_sum(form, form.type == bf16 ? 8 : form.type == fp16 ? 1 : 25, options);
    }
  }
}

TEST(Sum, AddsInFp32) {
  Call call;
  SumArgs args;
  Matrix output(bf16, 1, 520);
  args.input = reshaped(call.input(matrix(bf16, 8, 520, [](int j, int) { return j == 0   ? 256
                                                                                : j == 7 ? -256
                                                                                         : 0.5; })),
                        {1, 8, 520});
  args.output = call.output(output);
  call.run({.top_k = 8, .hidden = 520}, args);
  EXPECT_EQ(output.row(0), Vector(520, 3));
}

TEST(Sum, ReachesRowsPastFourBillionElements) {
  if (machine::is_simulated()) return SUCCEED();
  constexpr std::int64_t stride = 1 << 20;
  constexpr int last = 4097;
  const std::shared_ptr<void> memory = machine::allocate(2 * (last * stride + 520), false);
  const Matrix row = normal(bf16, 1, 520);
  machine::copy(static_cast<std::uint16_t*>(memory.get()) + last * stride, row.bytes.data(), row.bytes.size());
  const Tensor far{memory.get(), MOEJIT_BF16, 0, 2, {last + 1, 520}, {stride, 1}};
  Call call;
  Matrix summed(bf16, 1, 520), expanded(bf16, 1, 520);
  SumArgs sum;
  sum.input = far;
  sum.slot_rows = call.input(listed(int32, 1, 8, {-1, last, -1, -1, -1, -1, -1, -1}));
  sum.output = call.output(summed);
  call.run({.top_k = 8, .hidden = 520}, sum);
  ExpandArgs expand;
  expand.input = far;
  expand.row_slots = flat(call.input(listed(int32, 1, 1, {3 * last})));
  expand.output = call.output(expanded);
  call.run({.top_k = 3, .hidden = 520}, expand);
  EXPECT_EQ(summed, row);
  EXPECT_EQ(expanded, row);
}

TEST(Ops, NoTokensNeedNoMemory) {
  TopKArgs top_k;
  top_k.logits = tensor(nullptr, bf16, {0, 8});
  top_k.ids = tensor(nullptr, int32, {0, 2});
  top_k.weights = tensor(nullptr, fp32, {0, 2});
  EXPECT_NO_THROW(Call().run({.experts = 8, .top_k = 2}, top_k));
  SumArgs sum;
  sum.input = tensor(nullptr, bf16, {0, 8, 520});
  sum.output = tensor(nullptr, bf16, {0, 520});
  EXPECT_NO_THROW(Call().run({.top_k = 8, .hidden = 520}, sum));
}

TEST(Ops, RefusalsNameTheValueAndTheLimit) {
  const auto expect_refusal = [](const Spec& spec, const machine::OpArgs& args, const char* message) {
    EXPECT_THAT([&] { machine::run_op(spec, args, false); },
                testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(message)));
  };
  const auto changed = [](auto args, auto change) { return change(args), args; };
  Call call;
  const auto zeros = [&](DType type, int rows, int columns) { return call.input(listed(type, rows, columns, {0})); };

  const Spec router{.experts = 8, .top_k = 2};
  TopKArgs top_k;
  top_k.logits = zeros(bf16, 4, 8);
  top_k.ids = zeros(int32, 4, 2);
  top_k.weights = zeros(fp32, 4, 2);
  expect_refusal({.experts = 8, .top_k = 9}, top_k, "top_k is 9; it must be from 1 to 8");
  expect_refusal(router, TopKArgs(), "logits is missing");
  expect_refusal(router, changed(top_k, [](auto& a) { a.ids.shape[0] = 3; }), "its shape must be [4, 2]");
  expect_refusal(router, changed(top_k, [](auto& a) { a.logits.shape[0] = 1L << 40; }), "so split the call");
  expect_refusal(router, changed(top_k, [](auto& a) { a.logits.device = 1; }), "logits is on device 1");
  expect_refusal(router, changed(top_k, [](auto& a) { a.weights.data = a.ids.data; }), "overlaps");
  expect_refusal(router, changed(top_k, [](auto& a) { a.selection_bias = a.logits; }), "selection_bias is given");
  expect_refusal(router, changed(top_k, [](auto& a) { a.activated = 1; }), "activated is set");
  expect_refusal(router, changed(top_k, [](auto& a) { a.norm_epsilon = 1; }), "norm_epsilon is 1");

  AlignArgs align;
  align.ids = top_k.ids;
  align.sorted_slots = flat(zeros(int32, 1, 31));
  align.block_experts = flat(zeros(int32, 1, 8));
  expect_refusal({.experts = 60}, align, "block_rows is 0; it must be from 1 to 65536");
  align.block_rows = 4;
  expect_refusal({.experts = 60}, align, "lengths 31 and 8; 8 slots in blocks of 4 may need 32 and 8");
  expect_refusal({.experts = 60, .local_experts = 15, .expert_map = true}, align, "expert_map is missing");
  expect_refusal({.experts = 8, .local_experts = 4, .first_expert = 6}, align, "runs past the 8 experts");

  SumArgs sum;
  sum.input = reshaped(zeros(bf16, 16, 520), {2, 8, 520});
  sum.output = reshaped(sum.input, {2, 520});
  expect_refusal({.top_k = 8, .hidden = 520}, sum, "output is written, and overlaps input");
  expect_refusal({.top_k = 8, .hidden = 520, .dtype = int8}, sum, "dtype is int8; use bf16, fp16 or fp32");
  expect_refusal({.top_k = 8}, sum, "hidden is 0; it must be from 1 to");
}

}  // namespace
}  // namespace moejit::ops::test
