// Cases small enough to work out by hand.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <list>

#include "reference/formulas.hpp"
#include "reference/layer.hpp"
#include "reference/matrix.hpp"
#include "reference/number.hpp"

namespace moejit::reference {
namespace {

using device::Type;
using device::u16;
using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pointwise;

constexpr int width = 8;

MATCHER_P2(Slot, expert, weight, "") { return arg.expert == expert && std::abs(arg.weight - weight) <= 1e-3 * weight; }

/// Holds a call's tensors.
class Reference : public testing::Test {
 protected:
  device::Table floats(std::vector<float> values, int stride = 0) {
    return {floats_.emplace_back(std::move(values)).data(), stride, Type::fp32};
  }

  device::Table integers(std::vector<long long> values, int stride = 0) {
    return {integers_.emplace_back(std::move(values)).data(), stride, Type::int64};
  }

  u16* halves(const Vector& values) {
    std::vector<u16>& bits = halves_.emplace_back();
    for (const double value : values) bits.push_back(to_bits(value, spec.dtype));
    return bits.data();
  }

  /// For each factor, that multiple of the identity matrix.
  u16* identities(const Vector& factors) {
    Vector values;
    for (const double factor : factors) {
      for (int i = 0; i < width * width; ++i) values.push_back(i % (width + 1) == 0 ? factor : 0);
    }
    return halves(values);
  }

  std::vector<Choice> route_logits(const std::vector<float>& logits) {
    spec.experts = static_cast<int>(logits.size());
    args.logits = floats(logits);
    return route(spec, args, 0, std::memcpy);
  }

  /// Four experts that make x squared times 1, 10, 100 and 1000, and rows of twos.
  void use_squaring_experts(int tokens) {
    spec.activation = Activation::relu2;
    args.tokens = tokens;
    args.input = {halves(Vector(width, 2)), 0};
    args.gate_up = identities({1, 1, 1, 1});
    args.down = identities({1, 10, 100, 1000});
  }

  Vector output(int row = 0) { return output_rows(spec, args, std::vector{row}, std::memcpy)[0]; }

  Spec spec{.experts = 4, .top_k = 2, .hidden = width, .intermediate = width};
  device::Args args{};

 private:
  std::list<std::vector<float>> floats_;
  std::list<std::vector<long long>> integers_;
  std::list<std::vector<u16>> halves_;
};

auto all_near(double value) {
  return testing::AllOf(testing::SizeIs(width), Each(DoubleNear(value, 1e-4 * std::abs(value))));
}

TEST_F(Reference, ScalesSoftmaxOnce) {
  spec.routed_scale = 2.5F;
  EXPECT_THAT(route_logits({2, 1, 0, -1}), ElementsAre(Slot(0, 1.828), Slot(1, 0.672)));
  spec.renormalize = false;
  EXPECT_THAT(route_logits({2, 1, 0, -1}), ElementsAre(Slot(0, 1.610), Slot(1, 0.592)));
  use_squaring_experts(1);
  EXPECT_THAT(output(), all_near(4 * (1.6098 + 5.922)));
  spec.router = Router::topk_then_softmax;
  EXPECT_THAT(route_logits({2, 1, 0, -1}), ElementsAre(Slot(0, 1.828), Slot(1, 0.672)));
}

TEST_F(Reference, TiesGoToTheLowerIdAndSaturatedScoresDoNotTie) {
  EXPECT_THAT(route_logits({-1, -0.0F, 0, 0}), ElementsAre(Slot(1, 0.5), Slot(2, 0.5)));
  spec.router = Router::sigmoid_on_input;
  EXPECT_THAT(route_logits({100, 300, 200, NAN}), ElementsAre(Slot(1, 1.0), Slot(2, 1.0)));
}

TEST_F(Reference, BiasOnlySelectsAndDroppedGroupsStayOut) {
  spec.router = Router::sigmoid_grouped;
  spec.groups = 2;
  args.selection_bias = floats({-1, -1.1F, -1.2F, -1.3F, -2, -2, -2, -2});
  EXPECT_THAT(route_logits(std::vector<float>(8)), ElementsAre(Slot(0, 0.5), Slot(1, 0.5)));
  args.selection_bias = floats({3, 0, 0, 0, 0, 0, 2, 2});
  EXPECT_THAT(route_logits(std::vector<float>(8)), ElementsAre(Slot(6, 0.5), Slot(7, 0.5)));
  spec.router = Router::softmax_group_max;
  EXPECT_THAT(route_logits({3, 0, 0, 0, 0, 0, 3, 2}), ElementsAre(Slot(0, 0.9526), Slot(1, 0.04743)));
}

TEST_F(Reference, TinySumsFollowEachRoutersRule) {
  spec.router = Router::sigmoid_grouped;
  EXPECT_THAT(route_logits({-50, -50, -50, -50}), ElementsAre(Slot(0, 0.01857), Slot(1, 0.01857)));
  EXPECT_THAT(route_logits({-200, -200, -200, -200}), ElementsAre(Slot(0, 1.384e-67), Slot(1, 1.384e-67)));
  spec.router = Router::sigmoid_bias;
  EXPECT_THAT(route_logits({-50, -50, -50, -50}), ElementsAre(Slot(0, 0.5), Slot(1, 0.5)));
  EXPECT_THAT(route_logits({-1e4, -1e4, -1e4, -1e4}), ElementsAre(Slot(0, 0.0), Slot(1, 0.0)));
  spec.router = Router::softmax_bias;
  spec.norm_floor = 2;
  EXPECT_THAT(route_logits({0, 0, 0, 0}), ElementsAre(Slot(0, 0.125), Slot(1, 0.125)));
}

TEST_F(Reference, SparsemixerSharesOnlyWithNearLogits) {
  spec.router = Router::sparsemixer;
  EXPECT_THAT(route_logits({10, 1, 9.9F, 5}), ElementsAre(Slot(0, 0.525), Slot(2, 1.0)));
  // The gap is exactly twice the jitter, which an fp32 model does not count as beyond it.
  EXPECT_THAT(route_logits({1.5625F, 1.53125F, 0, 0}), ElementsAre(Slot(0, 0.5078), Slot(1, 1.0)));
}

TEST_F(Reference, Gemma4ScalesAfterNormalising) {
  spec.router = Router::gemma4;
  args.expert_scales = floats({2, 3, 5, 7});
  EXPECT_THAT(route_logits({0, 1, 0, 1}), ElementsAre(Slot(1, 1.5), Slot(3, 3.5)));
}

TEST_F(Reference, HashRoutingKeepsTheTablesOrder) {
  spec.router = Router::sqrtsoftplus;
  spec.hash_routing = true;
  args.hash_table = integers({1, 3, 9, 0}, 2);
  args.vocabulary = 2;
  const auto route_token = [&](long long token_id) {
    args.token_ids = integers({token_id});
    return route_logits({0, 100, 0, 900});
  };
  EXPECT_THAT(route_token(0), ElementsAre(Slot(1, 0.25), Slot(3, 0.75)));
  EXPECT_THAT(route_token(1), ElementsAre(Slot(9, 0.0), Slot(0, 1.0)));
  EXPECT_THAT(route_token(2), ElementsAre(Slot(-1, 0.0), Slot(-1, 0.0)));
}

TEST_F(Reference, SuppliedSlotsAreUsedAsGivenOrSkipped) {
  use_squaring_experts(4);
  spec.routed_scale = 9;
  args.ids = integers({-1, 3, -1, -1, 1LL << 32, 0, 2, 2}, 2);
  args.weights = floats({NAN, 1, NAN, NAN, NAN, 3, 1, 0.5}, 2);
  EXPECT_THAT(output_rows(spec, args, std::vector{0, 1, 2, 3}, std::memcpy),
              ElementsAre(all_near(4000), all_near(0), all_near(12), all_near(600)));
  spec.router = Router::sigmoid_on_input;
  EXPECT_THAT(output(2), all_near(36));
}

TEST_F(Reference, HoldsExpertsByRangeOrByMap) {
  use_squaring_experts(1);
  args.ids = integers({0, 3});
  args.weights = floats({1, 2});
  spec.local_experts = 2;
  spec.first_expert = 2;
  EXPECT_THAT(output(), all_near(80));
  const std::vector map{1, 0, -1, 2};
  args.expert_map = map.data();
  spec.first_expert = 0;
  spec.expert_map = true;
  EXPECT_THAT(output(), all_near(40));
}

TEST_F(Reference, AddsBiasesBeforeTheWeightAndThenTheSharedExpertAndResidual) {
  use_squaring_experts(1);
  spec.gate_up_bias = spec.down_bias = spec.shared_gate = true;
  spec.shared_intermediate = width;
  args.ids = integers({1, -1});
  args.weights = floats({0.5, 1});
  args.gate_up_bias = halves(Vector(32, 1));
  args.down_bias = halves(Vector(32, 6));
  args.shared_gate_up = identities({5});
  args.shared_down = identities({2});
  args.shared_gate = halves(Vector(width, 0));
  args.residual = {halves(Vector(width, 1000)), 0};
  EXPECT_THAT(output(), all_near(0.5 * (90 + 6) + 0.5 * 200 + 1000));
}

TEST_F(Reference, CountsAreClampedAndLaterRowsLeftAlone) {
  use_squaring_experts(8);
  spec.top_k = 1;
  spec.layout = Layout::sorted;
  std::vector counts{2, -5, 0, 3};
  args.counts = counts.data();
  EXPECT_THAT(output_rows(spec, args, std::vector{1, 2, 4, 5}, std::memcpy),
              ElementsAre(all_near(4), all_near(4000), all_near(4000), IsEmpty()));
  spec.layout = Layout::batched;
  args.batch_rows = 2;
  counts[0] = INT32_MAX;
  args.weights = floats({0.5});
  EXPECT_THAT(output_rows(spec, args, std::vector{1, 2, 4, 7}, std::memcpy),
              ElementsAre(all_near(2), IsEmpty(), IsEmpty(), all_near(2000)));
}

TEST_F(Reference, ReadsInterleavedAndTransposedWeights) {
  spec = {.experts = 1, .top_k = 1, .hidden = width, .intermediate = width};
  Vector gate_up(128);
  Vector down(64);
  const auto last_of_output = [&](int gate, int up, int down_at) {
    gate_up.assign(128, 0);
    down.assign(64, 0);
    gate_up[gate] = 20;
    gate_up[up] = -3;
    down[down_at] = 1;
    args.gate_up = halves(gate_up);
    args.down = halves(down);
    return output().back();
  };
  args.input = {halves({0, 0, 1, 0, 0, 0, 0, 0}), 0};
  // Input 2 feeds unit 3, which feeds output 7.
  EXPECT_NEAR(last_of_output(3 * 8 + 2, 11 * 8 + 2, 7 * 8 + 3), -60, 1e-5);
  spec.interleaved = true;
  EXPECT_NEAR(last_of_output(6 * 8 + 2, 7 * 8 + 2, 7 * 8 + 3), -60, 1e-5);
  spec.transposed = true;
  EXPECT_NEAR(last_of_output(2 * 16 + 6, 2 * 16 + 7, 3 * 8 + 7), -60, 1e-5);
}

TEST_F(Reference, MultipliesAMatrixTooLargeForOneFetch) {
  constexpr int size = 3000;
  std::vector<u16> weights(std::size_t{size} * size);
  Vector x(size);
  for (int i = 0; i < size; ++i) {
    weights[i * size + (i + 1) % size] = to_bits(1, DType::bf16);
    x[i] = i;
  }
  for (const bool transposed : {false, true}) {
    std::vector<std::size_t> fetches;
    const Fetch fetch = [&](void* to, const void* from, std::size_t bytes) {
      fetches.push_back(bytes);
      std::memcpy(to, from, bytes);
    };
    Vector expected = x;
    std::rotate(expected.begin(), transposed ? expected.end() - 1 : expected.begin() + 1, expected.end());
    const Linear shift{{{.transposed = transposed}, {1, size, size}, weights.data()}};
    EXPECT_THAT(multiply(shift, {x, x}, fetch), ElementsAre(expected, expected));
    ASSERT_EQ(fetches.size(), 2);
    EXPECT_EQ(fetches[0] + fetches[1], weights.size() * sizeof(u16));
  }
}

TEST(Activations, MatchTheirFormulas) {
  const auto of = [](Activation activation, double gate, double up) {
    return activate({.activation = activation, .activation_limit = 10}, gate, up);
  };
  using enum Activation;
  EXPECT_THAT((Vector{of(swiglu, 20, -20), of(swiglu_clamp, 20, -20), of(swiglu_step, 20, -20), of(swiglu_oai, 20, -20),
                      of(swiglu_oai, 1, 0), of(situ, 4, 25), of(geglu_tanh, 1, 2), of(relu2, 0, -3), of(relu2, 0, 3),
                      of(gelu, 0, 1), of(gelu_tanh, 0, 1), of(silu, 0, 1)}),
              Pointwise(DoubleNear(2e-5), Vector{-400, -99.99546, -100, -90, 0.84580, 56.95932, 1.68238, 0, 9, 0.84134,
                                                 0.84119, 0.73106}));
}

TEST(Numbers, EveryValueSurvivesAndMidpointsRoundToEven) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    for (int bits = 0; bits < 0xFFFF; ++bits) {
      const double value = to_double(bits, dtype);
      if (std::isnan(value)) continue;
      ASSERT_EQ(to_bits(value, dtype), bits);
      const double next = to_double(bits + 1, dtype);
      if (std::isfinite(value + next)) {
        ASSERT_EQ(to_bits((value + next) / 2, dtype), bits + bits % 2);
      }
    }
  }
  EXPECT_EQ(to_double(0xC040, DType::bf16), -3);
  EXPECT_EQ(to_double(0x7BFF, DType::fp16), 65504);
  EXPECT_EQ(to_double(1, DType::fp16), 0x1p-24);
  EXPECT_EQ(to_bits(1e5, DType::fp16), 0x7C00);
  EXPECT_TRUE(std::isnan(to_double(to_bits(NAN, DType::fp16), DType::fp16)));
}

TEST(Numbers, RelativeErrorCannotHideANan) {
  const auto error = [](double actual, double expected) {
    return relative_error(std::vector{to_bits(actual, DType::bf16)}, DType::bf16, Vector{expected});
  };
  EXPECT_EQ(error(5, 4), 0.25);
  EXPECT_EQ(error(0, 0), 0);
  EXPECT_EQ(error(1, 0), INFINITY);
  EXPECT_EQ(error(NAN, 1), INFINITY);
}

TEST_F(Reference, KeepsAnExpertOutputPastFp16sRange) {
  spec.dtype = DType::fp16;
  use_squaring_experts(1);
  args.input = {halves(Vector(width, 10)), 0};
  args.ids = integers({3, -1});
  args.weights = floats({0.1F, 0});
  EXPECT_THAT(output(), all_near(1e4));
}

}  // namespace
}  // namespace moejit::reference
