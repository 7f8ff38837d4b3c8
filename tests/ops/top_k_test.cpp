#include <cstring>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "tests/ops/call.hpp"

namespace moejit::ops::test {
namespace {

using enum DType;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

constexpr Spec plain_router{.experts = 64, .top_k = 8};
constexpr Spec grouped_router{
    .experts = 8, .top_k = 2, .router = Router::sigmoid_grouped, .groups = 2, .top_groups = 1};

/// Enough for the kernel that gives a warp several tokens.
int many_tokens() { return machine::is_simulated() ? 11 : 8195; }

struct Routing : Call {
  Routing(const Spec& router, const Matrix& logits, DType id_type = int32)
      : spec(router), ids(id_type, logits.rows, spec.top_k, 1), weights(fp32, logits.rows, spec.top_k) {
    args.logits = input(logits);
    args.ids = output(ids);
    args.weights = output(weights);
  }
  void run(bool portable = false) { Call::run(spec, args, portable); }

  Spec spec;
  Matrix ids, weights;
  TopKArgs args;
};

device::Table table_of(Matrix& source) { return {source.bytes.data(), source.stride, source.type}; }

/// Checks every row; and that a token's bits are the same in a small batch.
void expect_routing(const Spec& spec, DType type, bool with_bias = true) {
  SCOPED_TRACE(fmt::format("{} of {}, {}", codegen::name_of(spec.router), spec.experts, codegen::name_of(type)));
  constexpr int vocabulary = 9;
  Matrix logits = normal(type, many_tokens(), spec.experts, 1, 4);
  logits.set(1, spec.experts - 1, 6);
  // Among thousands of distinct rows, some two scores would be too close for fp32 to rank as the reference does.
  if (codegen::uses_selection_bias(spec)) logits.fill([&](int t, int e) { return logits.get(t % 131, e); });
  Matrix bias = normal(fp32, 1, spec.experts, 0.05);
  if (!with_bias) bias.fill_rows({0});
  Matrix scales = normal(bf16, 1, spec.experts);
  Matrix words = uniform(int64, logits.rows, 1, -1, vocabulary);
  Matrix hashes = uniform(int32, vocabulary, spec.top_k, 0, spec.experts - 1);
  const auto route = [&](int tokens, DType id_type) {
    auto call = std::make_unique<Routing>(spec, logits, id_type);
    TopKArgs& args = call->args;
    if (codegen::uses_selection_bias(spec) && with_bias) args.selection_bias = flat(call->input(bias));
    if (spec.router == Router::gemma4) args.expert_scales = flat(call->input(scales));
    if (spec.hash_routing) {
      args.token_ids = reshaped(call->input(words), {tokens});
      args.hash_table = call->input(hashes);
    }
    args.logits.shape[0] = args.ids.shape[0] = args.weights.shape[0] = tokens;
    call->run();
    return call;
  };
  const auto all = route(logits.rows, int32);
  const auto few = route(3, int64);
  for (int token = 0; token < 3; ++token) {
    EXPECT_EQ(few->ids.row(token), all->ids.row(token));
    EXPECT_EQ(few->weights.row(token), all->weights.row(token));
  }

  device::Args args{};
  args.logits = table_of(logits);
  args.selection_bias = table_of(bias);
  args.expert_scales = table_of(scales);
  args.token_ids = table_of(words);
  args.hash_table = table_of(hashes);
  args.vocabulary = vocabulary;
  for (int token = 0; token < logits.rows; ++token) {
    Vector ids, weights;
    for (const auto& [id, weight] : reference::route(spec, args, token, std::memcpy)) {
      ids.push_back(static_cast<double>(id));
      weights.push_back(weight);
    }
    ASSERT_EQ(all->ids.row(token), ids) << "token " << token;
    ASSERT_THAT(all->weights.row(token), Pointwise(DoubleNear(4e-6), weights)) << "token " << token;
  }
}

TEST(TopK, EveryRouterMatchesInBatchesOfAnySize) {
  for (int i = 0; i < std::ssize(codegen::names<Router>); ++i) {
    Spec spec{.experts = 60, .top_k = 3, .router = static_cast<Router>(i), .renormalize = i % 3 != 0};
    spec.routed_scale = 2.5;
    spec.jitter = 0.1F;
    if (spec.router == Router::softmax_group_max || spec.router == Router::sigmoid_grouped) {
      spec.groups = 6;
      spec.top_groups = 2;
    }
    expect_routing(spec, static_cast<DType>(i % 3));
  }
  expect_routing({.experts = 16, .top_k = 4, .router = Router::sqrtsoftplus, .hash_routing = true}, fp32);
}

TEST(TopK, AnySizeAndTypeMatches) {
  for (const DType type : {bf16, fp16, fp32}) expect_routing(plain_router, type);
  expect_routing({.experts = 8, .top_k = 2}, bf16);
  expect_routing({.experts = 1025, .top_k = 22}, fp32);
  if (machine::is_simulated()) return;
  for (const auto& [experts, k] :
       {std::pair{1, 1}, {2, 2}, {32, 32}, {128, 8}, {256, 8}, {257, 1}, {512, 10}, {2048, 32}}) {
    for (const DType type : {bf16, fp32}) expect_routing({.experts = experts, .top_k = k}, type);
  }
  expect_routing({.experts = 256, .top_k = 8, .router = Router::sigmoid_grouped, .groups = 8, .top_groups = 4}, fp32);
}

TEST(TopK, TheBiasIsOptional) {
  expect_routing({.experts = 60, .top_k = 3, .router = Router::sigmoid_bias, .routed_scale = 2.5}, bf16, false);
  expect_routing(grouped_router, fp32, false);
}

TEST(TopK, ActivatedScoresAndAWholeSelectionMatrix) {
  const Matrix scores = listed(fp32, 2, 8, {0.1, 0.3, 0.2, 0.1, 0.1, 0.2, 0.6, 0.1});
  Routing added(grouped_router, scores);
  added.args.activated = 1;
  added.args.selection_bias = flat(added.input(listed(bf16, 1, 8, {1, 0.25, 0, 0, 0, 0, 0, 0})));
  added.run();
  EXPECT_THAT(added.ids.row(1), ElementsAre(0, 1));
  EXPECT_THAT(added.weights.row(1), Pointwise(DoubleNear(1e-6), {0.25, 0.75}));

  Routing whole(grouped_router, scores);
  whole.args.activated = whole.args.bias_includes_scores = 1;
  whole.args.selection_bias = whole.input(listed(fp32, 2, 8, {0, 0, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0.11, 0.1, 0}));
  whole.run();
  EXPECT_THAT(values_of(whole.ids), ElementsAre(2, 3, 5, 6));
  EXPECT_THAT(values_of(whole.weights), Pointwise(DoubleNear(1e-6), {2. / 3, 1. / 3, 0.25, 0.75}));
}

TEST(TopK, AnEpsilonIsAddedToTheSum) {
  Routing call({.experts = 4, .top_k = 2, .renormalize = false}, listed(fp16, 1, 4, {0}));
  call.args.norm_epsilon = 0.5;
  call.run(true);
  EXPECT_THAT(call.ids.row(0), ElementsAre(0, 1));
  EXPECT_THAT(call.weights.row(0), Pointwise(DoubleNear(1e-6), {0.25, 0.25}));
}

TEST(TopK, SlotNumbersAndPaddingRows) {
  for (const int choice_major : {0, 1}) {
    const int tokens = many_tokens();
    Routing call(plain_router, normal(bf16, tokens, 64));
    Matrix numbers(int32, tokens, 8);
    call.args.slot_numbers = call.output(numbers);
    call.args.choice_major = choice_major;
    call.args.is_padding = flat(call.flags(listed(int8, tokens, 1, {0, 1, 0})));
    call.run();
    EXPECT_EQ(numbers,
              matrix(int32, tokens, 8, [&](int t, int j) { return choice_major ? j * tokens + t : t * 8 + j; }));
    for (int token = 0; token < tokens; ++token) {
      ASSERT_EQ(call.ids.row(token) == Vector(8, -1), token % 3 == 1);
      ASSERT_EQ(call.weights.row(token) == Vector(8, 0), token % 3 == 1);
    }
  }
}

TEST(TopK, ABadRowGetsDistinctIdsAndHarmsNoOther) {
  for (const int tokens : {8, many_tokens()}) {
    Matrix logits = normal(fp32, tokens, 64);
    Routing clean(plain_router, logits);
    clean.run();
    logits.set_row(3, {NAN});
    logits.set_row(4, {INFINITY});
    logits.set_row(5, {-INFINITY});
    logits.set(6, 47, NAN);
    Routing spoilt(plain_router, logits);
    spoilt.run();
    for (const int token : {0, 1, 2, 7}) {
      EXPECT_EQ(spoilt.ids.row(token), clean.ids.row(token));
      EXPECT_EQ(spoilt.weights.row(token), clean.weights.row(token));
    }
    for (const int token : {3, 4, 5}) EXPECT_THAT(spoilt.ids.row(token), ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
    EXPECT_THAT(spoilt.ids.row(6), testing::Not(testing::Contains(47)));
  }
}

TEST(TopK, LogitsThatDifferInTheLastBitAreToldApart) {
  Routing call(plain_router,
               matrix(fp32, many_tokens(), 64, [](int t, int e) { return t == 9 ? 1 + e * 0x1p-23 : -e; }));
  call.run();
  EXPECT_THAT(call.ids.row(8), ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
  EXPECT_THAT(call.ids.row(9), ElementsAre(63, 62, 61, 60, 59, 58, 57, 56));
}

}  // namespace
}  // namespace moejit::ops::test
