// Few formats are used, each in many ways, because every format is a kernel to compile.
#include <gmock/gmock.h>

#include "codegen/launch.hpp"
#include "codegen/spec.hpp"
#include "reference/number.hpp"
#include "tests/importing/model.hpp"

namespace moejit::importing::test {
namespace {

using enum Giving;
using enum WeightFormat;

constexpr Spec sized(Spec spec, int hidden, int width, int shared_width = 0) {
  spec.experts = 2;
  spec.top_k = 2;
  spec.hidden = hidden;
  spec.intermediate = width;
  spec.shared_intermediate = shared_width;
  return spec;
}

constexpr Spec gptq_symmetric{.weights = int4, .scale_dtype = DType::fp16};
constexpr Spec gptq_act_order{
    .weights = int4, .gate_up_bias = true, .zero_points = true, .scale_dtype = DType::fp16, .act_order = true};
constexpr Spec awq_int4{.weights = int4, .zero_points = true, .scale_dtype = DType::fp16};
constexpr Spec fp8{.weights = fp8_block};

void expect_exact(Model model, Giving giving, int first_column = 0) {
  model.expect_imported(model.imported(giving, first_column), first_column);
}

void expect_refused(const std::function<void()>& call, const std::string& words) {
  EXPECT_THAT(call, testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr(words)));
}

TEST(Import, Gptq) {
  expect_exact({sized(gptq_symmetric, 136, 232, 232), MOEJIT_CHECKPOINT_GPTQ, 232}, stacked);
  // The second half of 640 starts inside a group of 128.
  expect_exact({sized(gptq_symmetric, 64, 320), MOEJIT_CHECKPOINT_GPTQ, 640}, stacked_and_fused, 320);
}

TEST(Import, GptqWithActOrder) {
  expect_exact({sized(gptq_act_order, 1096, 24), MOEJIT_CHECKPOINT_GPTQ, 152}, stacked_and_fused, 128);
  expect_exact({sized(gptq_act_order, 264, 168), MOEJIT_CHECKPOINT_GPTQ, 232}, one_projection_at_a_time, 64);
}

TEST(Import, GptqV2With8Bits) {
  constexpr Spec spec{.weights = int8, .group_size = 64, .zero_points = true};
  expect_exact({sized(spec, 136, 72), MOEJIT_CHECKPOINT_GPTQ_V2, 200}, stacked, 128);
}

TEST(Import, Awq) {
  expect_exact({sized(awq_int4, 232, 64, 128), MOEJIT_CHECKPOINT_AWQ, 192}, stacked_and_fused, 64);
  Spec ungated = sized(awq_int4, 136, 40);
  ungated.activation = Activation::relu2;
  ungated.gate_up_bias = true;
  expect_exact({ungated, MOEJIT_CHECKPOINT_AWQ, 40}, one_projection_at_a_time);
  expect_exact({ungated, MOEJIT_CHECKPOINT_AWQ, 40}, stacked_and_fused);
}

TEST(Import, CompressedTensorsInt4WithActOrder) {
  constexpr Spec spec{.weights = int4, .group_size = 32, .zero_points = true, .act_order = true};
  expect_exact({sized(spec, 296, 136), MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, 232}, stacked, 96);
}

TEST(Import, CompressedTensorsInt8WithWholeRows) {
  constexpr Spec spec{.weights = int8, .group_size = 0};
  expect_exact({sized(spec, 136, 72), MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, 232}, one_projection_at_a_time, 24);
}

TEST(Import, CompressedTensorsNvfp4) {
  expect_exact({sized({.weights = nvfp4}, 80, 48, 48), MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, 96}, stacked_and_fused,
               48);
}

TEST(Import, ModelOpt) {
  Model model(sized({.weights = nvfp4}, 80, 112), MOEJIT_CHECKPOINT_MODELOPT, 144);
  model.expect_imported(model.imported(one_projection_at_a_time, 16), 16);

  // One scalar for each expert serves both halves.
  for (Expert& expert : model.experts) expert.up.global_scales = expert.gate.global_scales;
  std::vector<moejit_source> sources = model.sources(stacked_and_fused, 32);
  sources[0].gate_up.global_scale.rank = 1;
  const Args layer = model.empty_layer();
  import_all(model.spec, model.kind, sources, layer);
  model.expect_imported(layer, 32);
}

TEST(Import, GptOss) {
  constexpr Spec spec{.weights = mxfp4, .interleaved = true, .gate_up_bias = true};
  expect_exact({sized(spec, 2880, 32), MOEJIT_CHECKPOINT_GPT_OSS, 64}, stacked_and_fused, 32);
  expect_exact({sized(spec, 32, 736, 736), MOEJIT_CHECKPOINT_GPT_OSS, 2880}, stacked_and_fused, 736);
}

TEST(Import, DeepSeekMxfp4AndItsPadding) {
  Model model(sized({.weights = mxfp4}, 24, 24), MOEJIT_CHECKPOINT_DEEPSEEK_MXFP4, 56);
  const Args layer = model.imported(one_projection_at_a_time, 32);
  model.expect_imported(layer, 32);

  const device::Packing packing = codegen::packing_of(model.spec);
  const auto unit = download<std::uint8_t>(layer.down, packing.unit_bytes(), packing.unit_bytes());
  for (int row = 0; row < 16; ++row) {
    for (int k = row < 8 ? 24 : 0; k < 64; ++k) {
      for (int bit = 0; bit < 4; ++bit) {
        const int place = packing.code_bit(row, k, bit);
        ASSERT_EQ(unit[place / 8] >> place % 8 & 1, 0);
      }
    }
    EXPECT_EQ(unit[packing.scale_offset(row, row < 8 ? 32 : 0)], 0);
  }
}

TEST(Import, Mxfp4OfCompressedTensorsAndModelOpt) {
  const Spec spec = sized({.weights = mxfp4}, 96, 64, 64);
  expect_exact({spec, MOEJIT_CHECKPOINT_COMPRESSED_TENSORS, 128}, one_projection_at_a_time, 32);
  expect_exact({spec, MOEJIT_CHECKPOINT_MODELOPT, 128}, stacked_and_fused, 64);
}

TEST(Import, AGemmAloneHasOneMatrix) {
  Spec spec = sized(gptq_symmetric, 136, 72);
  spec.activation = Activation::none;
  spec.gemm_only = true;
  Model model(spec, MOEJIT_CHECKPOINT_GPTQ, 72);
  std::vector<moejit_source> sources = model.sources(stacked);
  const Args layer = model.empty_layer();
  EXPECT_EQ(layer.down.rank, 0);
  expect_refused([&] { import_all(spec, model.kind, sources, layer); }, "a gemm_only spec has one matrix");
  sources[0].down = {};
  import_all(spec, model.kind, sources, layer);
  model.expect_imported(layer);
}

TEST(Import, Fp8Blocks) {
  expect_exact({sized(fp8, 1040, 144), MOEJIT_CHECKPOINT_FP8_BLOCK, 400}, stacked, 256);
  expect_exact({sized(fp8, 144, 64, 64), MOEJIT_CHECKPOINT_FP8_BLOCK, 256, DType::fp32}, stacked_and_fused, 192);
  expect_exact({sized(fp8, 144, 144), MOEJIT_CHECKPOINT_FP8_BLOCK, 144, DType::bf16}, one_projection_at_a_time);
}

TEST(Import, Fp8ScalesAloneForWeightsThatStayInPlace) {
  Model model(sized(fp8, 256, 128), MOEJIT_CHECKPOINT_FP8_BLOCK, 128);
  std::vector<moejit_source> sources = model.sources(stacked_and_fused);
  Args layer = model.empty_layer();
  layer.gate_up = std::exchange(sources[0].gate_up.weights, {});
  layer.down = std::exchange(sources[0].down.weights, {});
  import_all(model.spec, model.kind, sources, layer);
  model.expect_imported(layer);
}

TEST(Import, AnFp8LayersBiasStaysTheCallers) {
  Model model(sized({.weights = fp8_block, .gate_up_bias = true}, 16, 16), MOEJIT_CHECKPOINT_FP8_BLOCK, 16);
  EXPECT_EQ(model.empty_layer().gate_up_bias.rank, 0);
  expect_refused([&] { model.imported(stacked); }, "gate.bias is given; it needs no import");
  for (Expert& expert : model.experts) expert.gate.bias = expert.up.bias = {};
  model.expect_imported(model.imported(stacked));
}

TEST(Import, InexactSlicesAreRefusedWithTheSplitsThatWork) {
  expect_refused([] { Model(sized(fp8, 16, 192), MOEJIT_CHECKPOINT_FP8_BLOCK, 1536).imported(stacked, 192); },
                 "among 1, 2, 3, 4, 6, 12, 24, 48, 96 ranks, or start every slice at a multiple of 128");
  expect_refused([] { Model(sized(gptq_symmetric, 8, 160), MOEJIT_CHECKPOINT_GPTQ, 640).imported(stacked, 160); },
                 "columns 160 to 319 of 640 cannot be sliced exactly from these int4 weights; split them equally "
                 "among 1, 2, 5, 10, ");
}

TEST(Import, FusedFp8IsRefusedWhereABlockMaySpanGateAndUp) {
  expect_refused([] { Model(sized(fp8, 16, 208), MOEJIT_CHECKPOINT_FP8_BLOCK, 208).imported(stacked_and_fused); },
                 "give gate and up apart");
}

TEST(Import, WrongTensorsAreRefused) {
  Model model(sized(gptq_act_order, 16, 16), MOEJIT_CHECKPOINT_GPTQ, 16);
  const moejit_source good = model.sources(stacked)[0];
  const Args good_layer = model.empty_layer();
  moejit_source source = good;
  Args layer = good_layer;
  const auto refuses = [&](const std::string& words) {
    expect_refused([&] { import_all(model.spec, model.kind, {&source, 1}, layer); }, words);
    source = good;
    layer = good_layer;
  };
  source.up.scales.dtype = MOEJIT_BF16;
  refuses("up.scales has dtype bf16; it must be fp16");
  source.stacked_experts = 0;
  refuses("gate.weights has rank 3 and shape [2, 2, 16]; its shape must be [2, 16]");
  source.first_expert = 1;
  refuses("within this rank's 2 routed experts");
  source.first_column = 8;
  refuses("first_column is 8");
  source.full_width = 8;
  refuses("full_width is 8");
  source.shared = 1;
  refuses("shared_intermediate is 0");
  source.down = {};
  refuses("down.group_index is missing");
  source.gate.zeros = {};
  refuses("gate.zeros is missing");
  source.gate.bias = {};
  refuses("gate.bias is missing");
  source.down.global_scale = source.down.scales;
  refuses("down.global_scale is given");
  source.gate_up.bias = source.up.bias;
  refuses("gate_up.bias is given without");
  source.gate_up = source.gate;
  refuses("either fused or apart");
  source.gate = source.up = source.down = {};
  refuses("give at least one");
  layer.input_order = {};
  refuses("layer.input_order is missing");
  layer.down.data = source.down.weights.data;
  refuses("is written, and overlaps");
  model.kind = MOEJIT_CHECKPOINT_AWQ;
  refuses("has no g_idx");
  model.kind = MOEJIT_CHECKPOINT_GPT_OSS;
  refuses("interleaved is not set");
  model.kind = MOEJIT_CHECKPOINT_MODELOPT;
  refuses("weights is int4, but a checkpoint of kind modelopt holds mxfp4 or nvfp4");
}

/// Spoils expert 1. Even a caller who ignores the error must not get plausible numbers.
void expect_defect(const Spec& format, bool in_down, const std::function<void(Expert&)>& spoil,
                   const std::string& words) {
  Model model(sized(format, 136, 136), MOEJIT_CHECKPOINT_GPTQ, 136);
  spoil(model.experts[1]);
  const Args layer = model.empty_layer();
  expect_refused([&] { import_all(model.spec, model.kind, model.sources(stacked), layer); }, words);

  const device::Packing packing = codegen::packing_of(model.spec);
  const Tensor& spoiled = in_down ? layer.down : layer.gate_up;
  const std::size_t halfwords = spoiled.shape[1] / 2;
  const auto bits = download<std::uint16_t>(spoiled, halfwords, halfwords);
  int nan_scales = 0;
  for (std::size_t unit = 0; unit < halfwords; unit += packing.unit_bytes() / 2) {
    nan_scales += std::isnan(reference::to_double(bits[unit + packing.scale_offset(0, 0) / 2], DType::fp16));
  }
  EXPECT_GT(nan_scales, 0) << words;
}

TEST(Import, ValuesThatCannotBeConvertedAreReported) {
  expect_defect(
      gptq_act_order, false, [](Expert& expert) { std::ranges::sort(expert.up.groups); },
      "gate and up must have the same order");
  expect_defect(
      gptq_act_order, false, [](Expert& expert) { expert.gate.groups[3] = expert.up.groups[3] = -1; },
      "the gate projection of expert 1 cannot be converted exactly: group_index has a group that is out of range");
  expect_defect(
      gptq_act_order, true, [](Expert& expert) { expert.down.groups[5] ^= 1; },
      "the down projection of expert 1 cannot be converted exactly: group_index has a group");
  expect_defect(
      gptq_act_order, true, [](Expert& expert) { expert.down.zeros[16][1] = 16; }, "row 16 has the zero point 15 + 1");
  expect_defect(
      gptq_symmetric, false, [](Expert& expert) { expert.up.zeros[32][0] = 9; },
      "the up projection of expert 1 cannot be converted exactly: row 32 has the zero point 9, not 8");
  expect_defect(
      gptq_symmetric, true, [](Expert& expert) { std::ranges::reverse(expert.down.groups); }, "set act_order");
}

/// By the checkpoint's own values, with no sorting and no slices.
std::vector<double> swiglu_expert(const Expert& expert, std::span<const double> input) {
  const auto project = [](const Projection& projection, std::span<const double> x) {
    std::vector<double> y(projection.codes.size());
    for (int n = 0; n < std::ssize(y); ++n) {
      if (!projection.bias.empty()) y[n] = reference::to_double(projection.bias[n], projection.spec.dtype);
      for (int k = 0; k < std::ssize(x); ++k) y[n] += projection.value(n, k) * x[k];
    }
    return y;
  };
  std::vector<double> inner = project(expert.up, input);
  std::ranges::transform(inner, project(expert.gate, input), inner.begin(),
                         [](double up, double gate) { return up * gate / (1 + std::exp(-gate)); });
  return project(expert.down, inner);
}

TEST(Import, RanksWithActOrderSumToTheCheckpointsLayer) {
  constexpr int tokens = 2;
  constexpr Spec spec = sized(gptq_act_order, 264, 192);
  Model model(spec, MOEJIT_CHECKPOINT_GPTQ, 2 * spec.intermediate);
  std::mt19937 random(1);
  std::vector<double> input;
  HostTensor input_bits{spec.dtype, {tokens, spec.hidden}};
  while (std::ssize(input) < tokens * spec.hidden) {
    const std::uint16_t bits = reference::to_bits(std::normal_distribution()(random), spec.dtype);
    input.push_back(reference::to_double(bits, spec.dtype));
    input_bits.bytes.insert(input_bits.bytes.end(),
                            {static_cast<std::uint8_t>(bits), static_cast<std::uint8_t>(bits >> 8)});
  }

  std::vector<double> sum(input.size());
  for (const int first_column : {0, spec.intermediate}) {
    Args args = model.imported(stacked, first_column);
    args.input = model.upload(input_bits);
    // Equal logits give each of the two experts the weight 0.5.
    args.logits = model.upload({spec.dtype, {tokens, 2}, std::vector<std::uint8_t>(4 * tokens)});
    args.output = model.upload(input_bits, true);
    args.workspace_bytes = codegen::workspace_bytes(spec, tokens);
    const std::shared_ptr<void> workspace = allocate(args.workspace_bytes, true);
    args.workspace = workspace.get();
    run_layer(spec, args);
    std::ranges::transform(
        sum, download<std::uint16_t>(args.output, 0, sum.size()), sum.begin(),
        [&](double others, std::uint16_t bits) { return others + reference::to_double(bits, spec.dtype); });
  }

  for (int token = 0; token < tokens; ++token) {
    const auto row = std::span(input).subspan(token * spec.hidden, spec.hidden);
    const std::vector<double> first = swiglu_expert(model.experts[0], row);
    const std::vector<double> second = swiglu_expert(model.experts[1], row);
    double error = 0;
    double norm = 0;
    for (int n = 0; n < spec.hidden; ++n) {
      const double expected = (first[n] + second[n]) / 2;
      error = std::hypot(error, sum[token * spec.hidden + n] - expected);
      norm = std::hypot(norm, expected);
    }
    EXPECT_LE(error / norm, reference::row_tolerance);
  }
}

}  // namespace
}  // namespace moejit::importing::test
