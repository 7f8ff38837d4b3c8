#include "runtime/bind.hpp"

#include <limits>
#include <random>

#include "codegen/error.hpp"
#include "codegen/launch.hpp"
#include "tests/runtime/described.hpp"

namespace moejit::runtime {
namespace {

class BindTest : public testing::Test {
 protected:
  [[nodiscard]] device::Args bound() const { return bind(spec, 64, 0, args); }

  /// The change is undone afterwards.
  void expect_refused(const std::function<void()>& change, const std::string& message) {
    const Args right = args;
    change();
    EXPECT_THAT([this] { return bound().tokens; }, fails_with(message));
    args = right;
  }

  /// The tensor is needed with `spec` as it is now, and refused with the plain spec.
  void expect_belongs_to_spec(Tensor moejit_args::*member, const std::string& name) {
    expect_refused([&] { args.*member = {}; }, name + " is missing");
    Args plain = plain_call(small_spec, 4);
    plain.*member = args.*member;
    EXPECT_THAT([&] { return bind(small_spec, 64, 0, plain).tokens; }, fails_with(name + " is given"));
  }

  void supply_routing() {
    args.logits = {};
    args.ids = tensor(far_address(7), DType::int64, {4, 2});
    args.weights = tensor(far_address(8), DType::bf16, {4, 2});
  }

  Spec spec = small_spec;
  Args args = plain_call(spec, 4);
};

TEST_F(BindTest, PassesOnAddressesStridesAndTypes) {
  spec.experts = 60;
  args = plain_call(spec, 4);
  args.logits.strides[0] = 64;
  args.input.strides[0] = 136;
  const device::Args result = bound();
  EXPECT_EQ(result.tokens, 4);
  EXPECT_EQ(result.logits.data, args.logits.data);
  EXPECT_EQ(result.logits.stride, 64);
  EXPECT_EQ(result.logits.type, device::Type::fp32);
  EXPECT_EQ(result.input.data, args.input.data);
  EXPECT_EQ(result.input.stride, 136);
  EXPECT_EQ(result.output.data, args.output.data);
  EXPECT_EQ(result.output.stride, 128);
  EXPECT_EQ(result.gate_up, args.gate_up.data);
  EXPECT_EQ(result.down, args.down.data);
  EXPECT_EQ(result.ids.data, nullptr);
  EXPECT_EQ(result.residual.data, nullptr);
}

TEST_F(BindTest, TakesEitherLogitsOrIdsAndWeights) {
  const Tensor logits = args.logits;
  expect_refused([&] { args.logits = {}; }, "logits is missing");
  supply_routing();
  EXPECT_EQ(bound().ids.type, device::Type::int64);
  EXPECT_EQ(bound().weights.type, device::Type::bf16);
  EXPECT_EQ(bound().logits.data, nullptr);
  expect_refused([&] { args.logits = logits; }, "ids is given");
  expect_refused([&] { args.weights = {}; }, "weights is missing");
  expect_refused([&] { args.ids.dtype = MOEJIT_FP32; }, "ids has dtype fp32; it must be int32 or int64");
  expect_refused([&] { args.chosen_ids = args.ids; }, "chosen_ids is given");
}

TEST_F(BindTest, NoTokensNeedNoPointers) {
  args = {};
  args.input = tensor(nullptr, spec.dtype, {0, 128});
  EXPECT_EQ(bound().tokens, 0);
}

TEST_F(BindTest, IgnoresTheStrideOfASingleRow) {
  args = plain_call(spec, 1);
  args.input.strides[0] = 1;
  EXPECT_EQ(bound().input.stride, 128);
}

TEST_F(BindTest, NamesTheWrongValue) {
  expect_refused([&] { args.input.dtype = MOEJIT_FP16; }, "input has dtype fp16; it must be bf16");
  expect_refused([&] { args.down.dtype = 77; }, "down has dtype 77");
  expect_refused([&] { args.input.rank = 9; }, "input has rank 9");
  expect_refused([&] { args.output.rank = -3; }, "output has rank -3");
  expect_refused([&] { args.input.shape[0] = 65; }, "token count is 65; this plan serves 0 to 64");
  expect_refused([&] { args.input.shape[0] = -1; }, "token count is -1");
  expect_refused([&] { args.input.shape[0] = (1LL << 32) + 4; }, "token count is 4294967300");
  expect_refused([&] { args.logits.shape[0] = 3; }, "shape [3, 8]; its shape must be [4, 8]");
  expect_refused([&] { args.gate_up.shape[1] = 96; }, "shape [8, 96, 128]; its shape must be [8, 192, 128]");
  expect_refused([&] { args.logits.strides[1] = 4; }, "strides [8, 4]; its last stride must be 1");
  expect_refused([&] { args.input.strides[0] = 132; }, "strides [132, 1]; its row stride must be a multiple of 8");
  expect_refused([&] { args.input.strides[0] = -128; }, "strides [-128, 1]; its row stride must be from 128");
  expect_refused([&] { args.input.strides[0] = 1LL << 31; }, "strides [2147483648, 1]");
  expect_refused([&] { args.output.strides[0] = 0; }, "output has shape [4, 128] and strides [0, 1]");
  expect_refused([&] { args.down.strides[0] += 96; }, "the stride of axis 0 must be 12288");
  expect_refused([&] { args.down.strides[1] = 104; }, "the stride of axis 1 must be 96");
  expect_refused([&] { args.input.data = far_address(1, 2); }, "input starts at 0x10000000002; it must be 16-byte");
  expect_refused([&] { args.logits.data = far_address(2, 2); }, "it must be 4-byte aligned");
  expect_refused([&] { args.gate_up.data = nullptr; }, "gate_up is a null pointer");
  expect_refused([&] { args.down.device = 1; }, "down is on device 1, but the plan is for GPU 0");
}

TEST_F(BindTest, ChecksTheWorkspace) {
  args.workspace_bytes = codegen::workspace_bytes(spec, 4);
  EXPECT_EQ(bound().tokens, 4);
  expect_refused([&] { --args.workspace_bytes; },
                 fmt::format("is {}; 4 tokens need at least {}", args.workspace_bytes - 1, args.workspace_bytes));
  expect_refused([&] { args.workspace = nullptr; }, "workspace is a null pointer");
  expect_refused([&] { args.workspace = far_address(6, 8); }, "16-byte aligned");
}

TEST_F(BindTest, RefusesToWriteOverAnythingElse) {
  const int row = 256;
  expect_refused([&] { args.output = args.input; }, "output is written, and overlaps input by 1024 bytes");
  expect_refused([&] { args.output.data = far_address(1, 3 * row); }, "overlaps input by 256 bytes");
  expect_refused([&] { args.output.data = far_address(1, -3 * row); }, "overlaps input by 256 bytes");
  expect_refused([&] { args.workspace = far_address(4, 16); }, "workspace is written, and overlaps down");
  expect_refused([&] { args.workspace = args.output.data; }, "overlaps workspace");
  expect_refused([&] { args.chosen_ids = tensor(args.logits.data, DType::int32, {4, 2}); }, "overlaps logits");
  args.output.data = far_address(1, 4 * row);
  EXPECT_EQ(bound().output.data, args.output.data);
}

TEST_F(BindTest, TheResidualMayBeTheInputOrExactlyTheOutput) {
  args.residual = args.input;
  EXPECT_EQ(bound().residual.data, args.input.data);
  args.residual = args.output;
  EXPECT_EQ(bound().residual.data, args.output.data);
  expect_refused([&] { args.residual.data = far_address(5, 256); }, "overlaps residual");
  expect_refused([&] { args.residual.strides[0] = 256; }, "overlaps residual");
  expect_refused([&] { args.residual.dtype = MOEJIT_FP16; }, "residual has dtype fp16");
}

TEST_F(BindTest, ExpertTensorsFollowTheSpec) {
  spec.activation = Activation::relu2;
  spec.transposed = spec.gate_up_bias = spec.down_bias = spec.shared_gate = spec.expert_map = true;
  spec.shared_intermediate = 40;
  spec.local_experts = 3;
  args.gate_up = tensor(far_address(3), spec.dtype, {3, 128, 96});
  args.down = tensor(far_address(4), spec.dtype, {3, 96, 128});
  args.gate_up_bias = tensor(far_address(10), spec.dtype, {3, 96});
  args.down_bias = tensor(far_address(11), spec.dtype, {3, 128});
  args.shared_gate_up = tensor(far_address(12), spec.dtype, {40, 128});
  args.shared_down = tensor(far_address(13), spec.dtype, {128, 40});
  args.shared_gate = tensor(far_address(14), spec.dtype, {1, 128});
  args.expert_map = tensor(far_address(15), DType::int32, {8});
  const device::Args result = bound();
  const std::vector<const void*> addresses = {result.gate_up_bias, result.down_bias,   result.shared_gate_up,
                                              result.shared_down,  result.shared_gate, result.expert_map};
  for (int i = 0; i < 6; ++i) EXPECT_EQ(addresses[i], far_address(10 + i));
  expect_belongs_to_spec(&moejit_args::gate_up_bias, "gate_up_bias");
  expect_belongs_to_spec(&moejit_args::down_bias, "down_bias");
  expect_belongs_to_spec(&moejit_args::shared_gate_up, "shared_gate_up");
  expect_belongs_to_spec(&moejit_args::shared_down, "shared_down");
  expect_belongs_to_spec(&moejit_args::shared_gate, "shared_gate");
  expect_belongs_to_spec(&moejit_args::expert_map, "expert_map");
  expect_refused([&] { args.expert_map.dtype = MOEJIT_INT64; }, "expert_map has dtype int64; it must be int32");
}

TEST_F(BindTest, BlockScalesAndAQuantisedInputFollowTheSpec) {
  spec.weights = WeightFormat::fp8_block;
  spec.quantized_input = true;
  spec.hidden = 272;
  spec.intermediate = spec.shared_intermediate = 144;
  args = plain_call(spec, 4);
  expect_refused([] {}, "input has dtype bf16; it must be e4m3");
  args.input.dtype = args.gate_up.dtype = args.down.dtype = MOEJIT_E4M3;
  args.shared_gate_up = tensor(far_address(7), DType::e4m3, {288, 272});
  args.shared_down = tensor(far_address(8), DType::e4m3, {272, 144});
  args.gate_up_scales = tensor(far_address(10), DType::fp32, {8, 4, 3});
  args.down_scales = tensor(far_address(11), DType::fp32, {8, 3, 2});
  args.shared_gate_up_scales = tensor(far_address(12), DType::fp32, {4, 3});
  args.shared_down_scales = tensor(far_address(13), DType::fp32, {3, 2});
  args.input_scales = tensor(far_address(14), DType::fp32, {4, 3});
  const device::Args result = bound();
  const std::vector<const void*> addresses = {result.scales.gate_up, result.scales.down, result.shared_scales.gate_up,
                                              result.shared_scales.down, result.input_scales.data};
  for (int i = 0; i < 5; ++i) EXPECT_EQ(addresses[i], far_address(10 + i));
  EXPECT_EQ(result.input.stride, 136);
  expect_belongs_to_spec(&moejit_args::gate_up_scales, "gate_up_scales");
  expect_belongs_to_spec(&moejit_args::down_scales, "down_scales");
  expect_belongs_to_spec(&moejit_args::shared_gate_up_scales, "shared_gate_up_scales");
  expect_belongs_to_spec(&moejit_args::shared_down_scales, "shared_down_scales");
  expect_belongs_to_spec(&moejit_args::input_scales, "input_scales");
  expect_refused([&] { args.down_scales = tensor(far_address(11), DType::fp32, {8, 2, 3}); }, "must be [8, 3, 2]");
  expect_refused([&] { args.down_scales.dtype = MOEJIT_UINT8; }, "down_scales has dtype uint8; it must be fp32");
  expect_refused([&] { args.input.strides[0] = 280; }, "its row stride must be a multiple of 16");
  expect_refused([&] { args.output.data = far_address(1, 4 * 272 - 16); }, "overlaps input by 16 bytes");
}

TEST_F(BindTest, ScalesMayKeepOrDropAxesOfSizeOne) {
  spec.weights = WeightFormat::int8_w8a8;
  spec.static_scales = spec.smoothing = true;
  args.gate_up.dtype = args.down.dtype = MOEJIT_INT8;
  args.gate_up_scales = tensor(far_address(10), DType::fp32, {8, 192, 1});
  args.down_scales = tensor(far_address(11), DType::fp32, {8, 128});
  args.input_scale = tensor(far_address(12, 4), DType::fp32, {1});
  args.activation_scale = tensor(far_address(13), DType::fp32, {1, 1});
  args.smoothing = tensor(far_address(14), DType::fp32, {8, 96});
  EXPECT_EQ(bound().input_scale, far_address(12, 4));
  EXPECT_EQ(bound().activation_scale, far_address(13));
  EXPECT_EQ(bound().smoothing, far_address(14));
  expect_belongs_to_spec(&moejit_args::input_scale, "input_scale");
  expect_belongs_to_spec(&moejit_args::activation_scale, "activation_scale");
  expect_belongs_to_spec(&moejit_args::smoothing, "smoothing");
  expect_refused([&] { args.input_scale.shape[0] = 8; }, "shape [8]; its shape must be [1]");
  expect_refused([&] { args.gate_up_scales.strides[1] = 2; }, "its last stride must be 1");

  spec.weights = WeightFormat::fp8_tensor;
  spec.smoothing = false;
  args.smoothing = {};
  args.gate_up.dtype = args.down.dtype = MOEJIT_E4M3;
  args.gate_up_scales = tensor(far_address(10), DType::fp32, {8, 2});
  args.down_scales = tensor(far_address(11), DType::fp32, {8});
  EXPECT_EQ(bound().scales.down, far_address(11));
  expect_refused([&] { args.gate_up_scales = args.down_scales; }, "shape [8]; its shape must be [8, 2]");
}

TEST_F(BindTest, PackedWeightsAreRowsOfBytes) {
  spec.weights = WeightFormat::int4;
  spec.act_order = true;
  // Each 16 x 64 unit has 512 bytes of codes and 32 of scales.
  expect_refused([] {}, fmt::format("its shape must be [8, {}]", 12 * 2 * 544));
  args.gate_up = tensor(far_address(3), DType::uint8, {8, 12 * 2 * 544});
  args.down = tensor(far_address(4), DType::uint8, {8, 8 * 2 * 544});
  args.input_order = tensor(far_address(10), DType::int32, {8, 128});
  EXPECT_EQ(bound().input_order, far_address(10));
  expect_belongs_to_spec(&moejit_args::input_order, "input_order");
}

TEST_F(BindTest, RouterTensorsFollowTheSpec) {
  spec.router = Router::sigmoid_bias;
  args.selection_bias = tensor(far_address(10), DType::bf16, {8});
  args.chosen_ids = tensor(far_address(11), DType::int64, {4, 2});
  args.chosen_weights = tensor(far_address(12), DType::fp32, {4, 2});
  EXPECT_EQ(bound().selection_bias.data, far_address(10));
  EXPECT_EQ(bound().chosen_ids.data, far_address(11));
  EXPECT_EQ(bound().chosen_weights.data, far_address(12));
  expect_belongs_to_spec(&moejit_args::selection_bias, "selection_bias");
  expect_refused([&] { supply_routing(); }, "selection_bias is given");
  expect_refused([&] { args.chosen_weights.dtype = MOEJIT_BF16; }, "it must be fp32");

  spec.router = Router::gemma4;
  spec.hash_routing = true;
  args.expert_scales = std::exchange(args.selection_bias, {});
  args.token_ids = tensor(far_address(13), DType::int64, {4});
  args.token_ids.strides[0] = 3;
  args.hash_table = tensor(far_address(14), DType::int32, {1000, 2});
  EXPECT_EQ(bound().expert_scales.data, far_address(10));
  EXPECT_EQ(bound().token_ids.stride, 3);
  EXPECT_EQ(bound().vocabulary, 1000);
  expect_belongs_to_spec(&moejit_args::expert_scales, "expert_scales");
  expect_belongs_to_spec(&moejit_args::token_ids, "token_ids");
  expect_belongs_to_spec(&moejit_args::hash_table, "hash_table");
}

TEST_F(BindTest, SortedAndBatchedRowsComeWithCounts) {
  spec.top_k = 1;
  spec.layout = Layout::sorted;
  args.counts = tensor(far_address(10), DType::int32, {8});
  expect_refused([] {}, "logits is given");
  args.logits = {};
  EXPECT_EQ(bound().counts, far_address(10));
  EXPECT_EQ(bound().weights.data, nullptr);
  expect_belongs_to_spec(&moejit_args::counts, "counts");
  expect_refused([&] { args.residual = args.input; }, "residual is given");

  spec.layout = Layout::batched;
  expect_refused([] {}, "input has rank 2; in the batched layout");
  args.input = tensor(far_address(1), spec.dtype, {8, 5, 128});
  args.output = tensor(far_address(5), spec.dtype, {8, 5, 128});
  args.weights = tensor(far_address(11), DType::fp32, {8, 5});
  EXPECT_EQ(bound().tokens, 40);
  EXPECT_EQ(bound().batch_rows, 5);
  EXPECT_EQ(bound().weights.stride, 1);
  expect_refused([&] { args.input.strides[0] = 6 * 128; }, "the stride of axis 0 must be 640");
  expect_refused([&] { args.input.shape[1] = 9; }, "token count is 72");
}

class BindGemmTest : public BindTest {
 protected:
  BindGemmTest() {
    spec.gemm_only = true;
    spec.activation = Activation::none;
    spec.intermediate = 192;
    args.logits = args.down = {};
    args.ids = tensor(far_address(7), DType::int32, {4, 2});
    args.output = tensor(far_address(5), spec.dtype, {8, 192});
  }
};

TEST_F(BindGemmTest, HasARowForEachSlotAndNothingOfTheLayersEnd) {
  const Args layer = plain_call(small_spec, 4);
  EXPECT_EQ(bound().tokens, 4);
  EXPECT_EQ(bound().weights.data, nullptr);
  args.weights = tensor(far_address(8), DType::fp32, {4, 2});
  args.output = tensor(far_address(5), spec.dtype, {4, 2, 192});
  EXPECT_EQ(bound().weights.data, far_address(8));
  EXPECT_EQ(bound().output.stride, 192);
  expect_refused([&] { args.output = layer.output; }, "shape [4, 128]; its shape must be [8, 192]");
  expect_refused([&] { args.output.data = args.input.data; }, "overlaps input");
  expect_refused([&] { args.ids = {}; }, "ids is missing");
  for (const auto member : {&moejit_args::logits, &moejit_args::down, &moejit_args::down_scales, &moejit_args::residual,
                            &moejit_args::shared_down, &moejit_args::activation_scale}) {
    expect_refused([&] { args.*member = layer.input; }, "is used only with a whole layer, not gemm_only");
  }
}

TEST_F(BindGemmTest, TakesBlocksInPlaceOfIds) {
  args.sorted_slots = tensor(far_address(10), DType::int32, {25});
  args.block_experts = tensor(far_address(11), DType::int32, {12});
  args.used_entries = tensor(far_address(12), DType::int32, {1});
  args.block_rows = 3;
  expect_refused([] {}, "ids is given");
  args.ids = {};
  const device::SlotBlocks blocks = bound().blocks;
  EXPECT_THAT(blocks, testing::FieldsAre(far_address(10), far_address(11), far_address(12), 25, 3));
  expect_refused([&] { args.block_rows = 0; }, "block_rows is 0; it must be from 1 to 65536");
  expect_refused([&] { args.block_rows = 2; }, "block_experts has rank 1 and shape [12]; its shape must be [13]");
  expect_refused([&] { args.sorted_slots.shape[0] = 1LL << 40; }, "the length of sorted_slots is 1099511627776");
  expect_refused([&] { args.sorted_slots.dtype = MOEJIT_INT64; }, "sorted_slots has dtype int64; it must be int32");
  expect_refused([&] { args.sorted_slots = {}; }, "block_experts is given, but is used only with sorted_slots");
  expect_refused([&] { args.output_rows = args.sorted_slots; }, "output_rows is given");
  args.used_entries = {};
  spec.expert_map = true;
  EXPECT_EQ(bound().blocks.used, nullptr);
  expect_refused([&] { args.expert_map = args.sorted_slots; }, "block_experts are local already");
}

TEST_F(BindGemmTest, SortedRowsMayBeScattered) {
  spec.top_k = 1;
  spec.layout = Layout::sorted;
  args.ids = {};
  args.output.shape[0] = 4;
  args.counts = tensor(far_address(10), DType::int32, {8});
  EXPECT_EQ(bound().output_rows, nullptr);
  args.output_rows = tensor(far_address(11), DType::int32, {4});
  args.output.shape[0] = 90;
  EXPECT_EQ(bound().output_rows, far_address(11));
  EXPECT_EQ(bound().output_height, 90);
  expect_refused([&] { args.output_rows = {}; }, "shape [90, 192]; its shape must be [4, 192]");
  expect_refused([&] { args.output_rows.shape[0] = 3; }, "its shape must be [4]");
  expect_refused([&] { args.sorted_slots = args.counts; }, "sorted_slots is given");
}

TEST_F(BindGemmTest, ForeignLayoutsHaveTheirLibrarysShapes) {
  spec.weights = WeightFormat::int4;
  spec.group_size = 32;
  spec.zero_points = true;
  spec.weight_layout = WeightLayout::wna16;
  args.gate_up = tensor(far_address(3), DType::uint8, {8, 192, 64});
  args.group_scales = tensor(far_address(10), DType::bf16, {8, 192, 4});
  args.group_zeros = tensor(far_address(11), DType::uint8, {8, 96, 4});
  EXPECT_THAT(bound().group_terms, testing::FieldsAre(far_address(10), far_address(11), nullptr, 4));
  expect_belongs_to_spec(&moejit_args::group_scales, "group_scales");
  expect_belongs_to_spec(&moejit_args::group_zeros, "group_zeros");
  expect_refused([&] { args.group_scales.dtype = MOEJIT_FP16; }, "group_scales has dtype fp16; it must be bf16");

  spec.weight_layout = WeightLayout::marlin;
  spec.act_order = true;
  args.gate_up = tensor(far_address(3), DType::int32, {8, 8, 384});
  args.input_order = tensor(far_address(13), DType::int32, {8, 128});
  args.group_scales = tensor(far_address(10), DType::bf16, {8, 9, 192});
  args.group_zeros = tensor(far_address(11), DType::int32, {8, 9, 24});
  expect_refused([] {}, "shape [8, 9, 192]; its shape must be [8, 4, 192]");
  spec.indexed_groups = true;
  args.group_index = tensor(far_address(12), DType::int32, {8, 128});
  EXPECT_THAT(bound().group_terms, testing::FieldsAre(far_address(10), far_address(11), far_address(12), 9));
  expect_belongs_to_spec(&moejit_args::group_index, "group_index");
  expect_refused([&] { args.group_scales.shape[1] = 0; }, "the number of groups in group_scales is 0");
}

TEST_F(BindTest, AnyDescriptionIsEitherRightOrRefused) {
  constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
  const std::int64_t values[] = {-most - 1, -1, 0, 1, 2, 3, 4, 5, 8, 128, 1LL << 31, 1LL << 32, most};
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    args = plain_call(spec, 4);
    Tensor* const tensors[] = {&args.input, &args.logits, &args.gate_up, &args.down, &args.output};
    Tensor& changed = *tensors[random() % 5];
    const std::int64_t value = values[random() % std::size(values)];
    (random() % 2 == 0 ? changed.shape : changed.strides)[random() % MOEJIT_MAX_RANK] = value;
    if (random() % 4 == 0) changed.rank = static_cast<int>(values[random() % std::size(values)]);
    try {
      const device::Args result = bound();
      if (result.tokens == 0) continue;
      EXPECT_EQ(result.tokens, 4);
      EXPECT_EQ(result.input.stride, args.input.strides[0]);
      EXPECT_GE(result.logits.stride, 8);
      EXPECT_GE(result.output.stride, 128);
    } catch (const Failure& failure) {
      EXPECT_EQ(failure.fault(), Fault::invalid_argument);
    }
  }
}

}  // namespace
}  // namespace moejit::runtime
