// The quantised formats, in cases small enough to work out by hand.
#include <gmock/gmock.h>

#include <cstring>
#include <numeric>

#include "reference/foreign_layouts.hpp"
#include "reference/matrix.hpp"
#include "reference/number.hpp"
#include "reference/weights.hpp"

namespace moejit::reference {
namespace {

using device::u8;
using enum WeightFormat;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

TEST(NarrowNumbers, EveryE4m3SurvivesAndMidpointsRoundToEven) {
  for (int code = 0; code < 255; ++code) {
    if (code == 0x7F) continue;
    ASSERT_EQ(to_e4m3(from_e4m3(code)), code);
    if (code % 128 == 126) continue;
    ASSERT_EQ(to_e4m3((from_e4m3(code) + from_e4m3(code + 1)) / 2), code + code % 2);
  }
  EXPECT_THAT((Vector{from_e4m3(1), from_e4m3(0x38), from_e4m3(0xFE), from_e4m3(to_e4m3(1e9)), from_e2m1(1),
                      from_e2m1(15), from_e8m0(125)}),
              ElementsAre(0x1p-9, 1, -448, 448, 0.5, -6, 0.25));
  EXPECT_TRUE(std::isnan(from_e4m3(0xFF)));
}

TEST(Dequantising, ScalesOfBytesBelongToTheirHalfRowOrBlock) {
  constexpr codegen::Matrix shape{2, 144, 272};
  const std::vector<u8> bytes(std::size_t{288} * 272, 0xC0);  // -2 in e4m3, and -64 in int8
  std::vector<float> scales(288);
  for (int i = 0; i < 288; ++i) scales[i] = static_cast<float>(i + 1);
  const auto corners = [&](const Spec& spec) {
    const auto rows = dequantized_rows({spec, shape, bytes.data(), scales.data()}, std::memcpy);
    return Vector{rows[1][127], rows[143][128], rows[144][0], rows[287][271]};
  };
  EXPECT_THAT(corners({.weights = fp8_tensor, .interleaved = true}), ElementsAre(-2, -2, -4, -4));
  EXPECT_THAT(corners({.weights = fp8_channel}), ElementsAre(-4, -288, -290, -576));
  EXPECT_THAT(corners({.weights = int8_w8a8, .interleaved = true}),
              ElementsAre(-64 * 3, -64 * 287, -64 * 2, -64 * 288));
  EXPECT_THAT(corners({.weights = fp8_block}), ElementsAre(-2, -10, -14, -24));
}

TEST(Dequantising, APackedWeightIsItsCodeLessItsZeroTimesItsScale) {
  constexpr codegen::Matrix shape{2, 24, 104};
  const auto value_of = [&](const Spec& spec, int code, int scale, int zero) {
    // Up's row 21 and column 99 are row 5 and column 35 of a unit that the padding cuts both ways.
    const device::Packing packing = codegen::packing_of(spec);
    std::vector<u8> bytes(codegen::weight_bytes(spec, shape));
    u8* unit = &bytes[packing.unit_offset(2, shape.depth, 1, 21, 99)];
    for (int bit = 0; bit < packing.code_bits(); ++bit) {
      const int place = packing.code_bit(5, 35, bit);
      unit[place / 8] |= (code >> bit & 1) << place % 8;
    }
    std::memcpy(unit + packing.scale_offset(5, 35), &scale, packing.scale_bytes());
    if (spec.zero_points) unit[packing.zero_offset(5, 35)] = zero;
    const float scales[] = {100, 3};
    return dequantized_rows({spec, shape, bytes.data(), scales}, std::memcpy).at(24 + 21).at(99);
  };
  const int bf16_half = to_bits(0.5, DType::bf16);
  EXPECT_EQ(value_of({.weights = int4}, 13, bf16_half, 0), 2.5);
  EXPECT_EQ(value_of({.weights = int4, .group_size = 32, .zero_points = true}, 2, bf16_half, 11), -4.5);
  EXPECT_EQ(value_of({.weights = int8, .zero_points = true, .scale_dtype = DType::fp16}, -100, 0x4000, -3), -194);
  EXPECT_EQ(value_of({.weights = mxfp4}, 13, 129, 0), -12);
  EXPECT_EQ(value_of({.weights = nvfp4}, 3, 0x40, 0), 9);
}

/// One int8_w8a8 expert whose matrices are both the identity, so that it squares the positive inputs.
struct Squaring : testing::Test {
  static constexpr int width = 144;

  Vector first_and_last(Activations activations = Activations::exact) {
    const Vector row = output_rows(spec, args, std::array{0}, std::memcpy, activations)[0];
    return {row[0], row[1], row[width - 1]};
  }

  void SetUp() override {
    for (std::size_t i = 0; i < width; ++i) identity[i * (width + 1)] = 1;
    input[0] = to_bits(127, spec.dtype);
    input[1] = to_bits(20.25, spec.dtype);
    input[width - 1] = to_bits(0.25, spec.dtype);
    args.tokens = 1;
    args.input = {input.data(), width};
    args.logits = {ones.data(), 1, device::Type::fp32};
    args.gate_up = args.down = identity.data();
    args.scales = {ones.data(), ones.data()};
  }

  Spec spec{.experts = 1,
            .top_k = 1,
            .hidden = width,
            .intermediate = width,
            .weights = int8_w8a8,
            .activation = Activation::relu2};
  device::Args args{};
  std::vector<u8> identity = std::vector<u8>(std::size_t{width} * width);
  std::vector<float> ones = std::vector<float>(width, 1);
  std::vector<device::u16> input = std::vector<device::u16>(width);
};

TEST_F(Squaring, QuantisesEachBlockOf128ByItsOwnLargestValue) {
  EXPECT_THAT(first_and_last(), ElementsAre(127 * 127, 20.25 * 20.25, 0.0625));
  // 20.25 becomes 20. Its square, 400, is nearest to three 127ths of 127 x 127.
  EXPECT_THAT(first_and_last(Activations::quantized), Pointwise(DoubleNear(1e-3), Vector{127 * 127, 3 * 127, 0.0625}));
}

TEST_F(Squaring, StaticScalesClampTheInputAndTheSmoothedActivations) {
  spec.static_scales = spec.smoothing = true;
  const float scales[] = {0.25F, 8};
  std::vector<float> smoothing(width, 4);
  smoothing[0] = 0.5F;
  args.input_scale = &scales[0];
  args.activation_scale = &scales[1];
  args.smoothing = smoothing.data();
  EXPECT_THAT(first_and_last(), ElementsAre(31.75 * 31.75 / 2, 127 * 8, 0.25));
  EXPECT_THAT(first_and_last(Activations::quantized), ElementsAre(504, 127 * 8, 0));
}

TEST_F(Squaring, AQuantisedInputIsItsBytesTimesTheirScale) {
  spec.quantized_input = true;
  input.assign(width, 0x0302);
  float scale = 0.5F;
  args.input_scales = {&scale, 1, device::Type::fp32};
  EXPECT_THAT(first_and_last(), ElementsAre(1, 2.25, 2.25));

  scale += 0x1p-10F;  // Too little for bf16 to show
  EXPECT_THAT(first_and_last(), ElementsAre(1, 2.25, 2.25));
}

TEST_F(Squaring, ActOrderNamesTheInputColumnOfEachPackedOne) {
  spec.weights = int8;
  spec.act_order = true;
  const device::Packing packing = codegen::packing_of(spec);
  std::vector<u8> packed(packing.matrix_bytes(1, width, width));
  const device::u16 one = to_bits(1, DType::bf16);
  for (int i = 0; i < width; ++i) {
    u8* unit = &packed[packing.unit_offset(1, width, 0, i, i)];
    unit[packing.code_bit(i % 16, i % 64, 0) / 8] = 1;
    std::memcpy(unit + packing.scale_offset(i % 16, i % 64), &one, sizeof one);
  }
  std::vector<int> order(width, width);
  order[0] = width - 1;
  order[1] = 0;
  args.gate_up = args.down = packed.data();
  args.input_order = order.data();
  EXPECT_THAT(first_and_last(), ElementsAre(0.0625, 127 * 127, 0));
}

TEST(ForeignLayouts, MarlinWordsAreThoseOfVllmsPacker) {
  const auto words = [](int bits) {
    const ForeignLayout layout{WeightLayout::marlin, bits, 64, 32, 1};
    std::vector<std::uint32_t> packed(std::size_t{64} * bits);
    for (int n = 0; n < 64; ++n) {
      for (int k = 0; k < 32; ++k) {
        const std::int64_t bit = layout.code(n, k) * bits;
        packed.at(bit / 32) |= (3U * k + 5 * n + k / 4 + n / 8) % (1U << bits) << bit % 32;
      }
    }
    return std::array{packed[0], packed[1], packed[5]};
  };
  EXPECT_THAT(words(4), ElementsAre(0x6cd339a0, 0x8ef55bc2, 0xe45bb128));
  EXPECT_THAT(words(8), ElementsAre(0x1d031a00, 0x462c4329, 0xead0e7cd));
}

/// Expert e multiplies by e + 1, and input row r holds 10^r, so each output tells where it came from.
class GemmAlone : public testing::Test {
 protected:
  GemmAlone() {
    for (int i = 0; i < 3; ++i) {
      input[i][0] = to_bits(std::pow(10, i), DType::bf16);
      weights[i][0] = to_bits(i + 1, DType::bf16);
    }
  }

  /// The first value of each row; -1 for a row that is left alone.
  Vector first_column() {
    std::vector<int> rows(output_height(spec, 3));
    std::iota(rows.begin(), rows.end(), 0);
    Vector column;
    for (const Vector& row : output_rows(spec, args, rows, std::memcpy)) column.push_back(row.empty() ? -1 : row[0]);
    return column;
  }

  Spec spec{
      .experts = 3, .top_k = 2, .hidden = 8, .intermediate = 8, .activation = Activation::none, .gemm_only = true};
  device::u16 input[3][8]{};
  device::u16 weights[3][64]{};
  float row_weights[6] = {1, 2, 0.5, 1, 1, 4};
  device::Args args = [this] {
    device::Args call{};
    call.tokens = 3;
    call.input = {input[0], 8};
    call.gate_up = weights;
    return call;
  }();
};

TEST_F(GemmAlone, ASlotReadsItsTokenAndASkippedOneIsZeros) {
  int ids[] = {2, 0, -1, 1, 3, 2};
  args.ids = {ids, 2, device::Type::int32};
  EXPECT_THAT(first_column(), ElementsAre(3, 1, 0, 20, 0, 300));
  args.weights = {row_weights, 2, device::Type::fp32};
  EXPECT_THAT(first_column(), ElementsAre(3, 2, 0, 20, 0, 1200));
}

TEST_F(GemmAlone, BlocksCountUpToTheUsedEntries) {
  const int slots[] = {5, 6, 0, 1, 2, 2, -1, 3, 4};
  const int experts[] = {1, -1, 2};
  const int used = 8;
  args.blocks = {slots, experts, &used, 9, 3};
  EXPECT_THAT(first_column(), ElementsAre(2, 0, 0, 30, 0, 200));
}

TEST_F(GemmAlone, TheScatterMovesCountedRowsWithTheirWeights) {
  spec.top_k = 1;
  spec.layout = Layout::sorted;
  const int counts[] = {1, 0, 1};
  const int places[] = {2, 0, 1};
  args.counts = counts;
  args.weights = {row_weights, 1, device::Type::fp32};
  EXPECT_THAT(first_column(), ElementsAre(1, 60, -1));
  args.output_rows = places;
  args.output_height = 3;
  EXPECT_THAT(first_column(), ElementsAre(60, -1, 1));
}

}  // namespace
}  // namespace moejit::reference
