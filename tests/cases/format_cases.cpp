// Quantised weights: each format in each family, and the faults that are known from other libraries' formats.
#include <gmock/gmock.h>

#include "codegen/spec.hpp"
#include "tests/cases/table.hpp"
#include "tests/cases/weights.hpp"

namespace moejit::cases {
namespace {

constexpr int format_tokens = 40;

/// A power of four, or a value that quantising moves by about 2% (int8: 0.8%).
const std::vector<double> lattice_inputs{1, -1, 7.0 / 16, -7.0 / 16};

double one_or_four(std::uint64_t bits) { return bits % 2 == 0 ? 1 : 4; }

bool is_linear_for_large_gates(Activation activation) {
  return activation == Activation::swiglu || activation == Activation::geglu_tanh || activation >= Activation::relu2;
}

/// Each row of gate and up picks one input, and every factor before the down GEMM is a power of four. So whatever is
/// quantised has one of a few significands, whose ratios all lie clear of the rounding boundaries: no right kernel
/// takes another code or block maximum than the reference. The down weights and their scales stay random.
Call lattice_call(const Layer& layer) {
  const Spec& spec = layer.program.spec;
  const double gate_size = spec.activation == Activation::relu2 ? 0.25 : 256;
  constexpr double up_size = 0x1p-12;
  Call call = layer.call(layer.max_tokens, {.seed = 9, .supplied_ids = true});
  for (const Gemm gemm : {Gemm::gate_up, Gemm::shared_gate_up}) {
    int picked = 0;
    set_weights(
        call, gemm,
        [&](const Position& at) {
          if (at.k == 0) picked = static_cast<int>(bits_at(at, 1) % spec.hidden);
          return at.k == picked ? 1 : 0;
        },
        [&](const Position& at) { return (at.half == 0 ? gate_size : up_size) * one_or_four(bits_at(at, 2)); });
  }
  call.gate_up_bias.fill_rows({0});
  call.smoothing.fill_from({1, 0.25}, 3);
  if (spec.router == Router::sigmoid_on_input) call.weights.fill_from({1, 4}, 4);
  call.input_scale.fill_rows({4 / largest_code(spec)});
  call.activation_scale.fill_rows({(codegen::is_gated(spec) || gate_size < 1 ? 4 : 1024) / largest_code(spec)});

  Tensor input(spec.dtype, call.input.rows, spec.hidden);
  input.fill_from(lattice_inputs, 5);
  input.fill([&](int row, int column) {
    const std::uint64_t bits = bits_at({Gemm::gate_up, 0, 0, row, column / device::scale_block}, 6);
    const bool clamped = spec.static_scales && column % 16 == 0;
    return input.get(row, column) * (clamped ? 16 : one_or_four(bits));
  });
  call.set_input(input);
  return call;
}

void check_format(const Layer& layer) {
  layer.check(layer.call(layer.max_tokens, {.rough = true}));
  layer.check(layer.call(1, {.seed = 1, .padded = true, .residual = true, .tiny_weights = true}));
}

/// A block of zeros has the scale 0, which has no reciprocal. Padding rows are such.
void check_zero_rows_and_blocks(const Layer& layer) {
  Call call = layer.call(4);
  call.input.set_row(0, {0});
  for (int k = 0; k < device::scale_block; ++k) call.input.set(1, k, 0);
  layer.check(call);
}

/// A symmetric quantiser may negate a group's scale to use the lowest code, and a dead group has the scale 0.
void check_scales_of_any_sign(const Layer& layer) {
  Call call = layer.call(2);
  for (const Gemm gemm : {Gemm::gate_up, Gemm::down}) {
    set_weights(
        call, gemm, [](const Position& at) { return static_cast<int>(bits_at(at, 1) % 16) - 8; },
        [](const Position& at) {
          return std::array{-0x1p-5, 0.0, 0x1p-6}[bits_at(at, 2) % 3];
        });
  }
  layer.check(call);
}

/// int8 has no code for it, and a static scale is not made from the values.
void check_nan_stays_nan(const Layer& layer) {
  Call call = layer.call(2);
  call.input.set(1, 200, NAN);
  EXPECT_THAT(layer.check(call, {1}).output.row(1), testing::Each(testing::IsNan()));
}

/// 448 x 448 + 16383 is 217,087, where an accumulator of 14 bits would lose every 1.
void check_ones_beside_a_large_product(const Layer& layer) {
  Call call = layer.call(1, {.supplied_ids = true});
  Tensor input(call.spec.dtype, 1, call.spec.hidden);
  input.fill([](int, int k) { return k == 0 ? 448 : 1; });
  call.set_input(input);
  call.weights.fill_rows({1});
  set_weights(call, Gemm::gate_up, [](const Position& at) { return at.k == 0 ? 448 : 1; });
  set_weights(call, Gemm::down, [](const Position& at) { return at.k == 0 ? 1 : 0; });
  EXPECT_THAT(layer.check(call).output.row(0), testing::Each(testing::DoubleNear(217'087, 0.005 * 217'087)));
}

/// With a lone activation of 1, the output is a column of the down weights as the kernel decoded them.
void check_weights_are_rounded_once(const Layer& layer) {
  Call call = layer.call(1, {.supplied_ids = true, .rough = true});
  call.weights.fill_rows({1});
  call.input.fill_rows({1});
  set_weights(call, Gemm::gate_up, [](const Position& at) { return at.column == 5 && at.k == 0 ? 1 : 0; });
  const std::vector<double> weights = call.expected().front();
  for (std::size_t i = 0; const double actual : layer.run(call).output.row(0)) {
    const double half_step = with_significant_bits(std::abs(weights[i]), 1) * 0x1p-8;
    ASSERT_TRUE(actual == weights[i] || std::abs(actual - weights[i]) <= 1.05 * half_step)
        << actual << " is not " << weights[i];
    ++i;
  }
}

std::vector<Layer> gathering_and_copying(const Spec& spec, const codegen::Target& target) {
  const Layer usual = make_layer(spec, target, wgmma, format_tokens);
  codegen::Config other = usual.program.config;
  other.copies_input = !other.copies_input;
  return {usual, {codegen::generate(spec, target, other, format_tokens), format_tokens}};
}

/// Packed wgmma stages of two slices of 64, in each height of tile, with the fewest stages and with more. Those differ
/// in how many blocks share an SM.
void add_deep_stage_case(Table& table, const std::string& name, const Spec& spec, bool copies = false) {
  constexpr int tokens = 220;
  const auto layers = [spec, copies, is_sample = table.is_sample](const codegen::Target& target) {
    std::vector<Layer> found;
    for (const auto& [height, stages] : {std::pair{48, 5}, {16, 3}, {96, 3}, {144, 3}}) {
      const codegen::Tile tile{256, 128, stages, 8};
      const codegen::Config config{codegen::Family::wgmma, height, tile, tile, copies};
      found.push_back({codegen::generate(spec, target, config, tokens), tokens});
      if (is_sample) break;
    }
    return found;
  };
  const auto check = [](const std::vector<Layer>& all) {
    for (const Layer& layer : all) layer.check(layer.call(tokens));
  };
  table.cases.push_back({"DeepStages" + name, wgmma, layers, check, spec.weights});
}

/// K has an odd number of slices, and a narrow bf16 layer's integer weights are multiplied as two terms.
void add_deep_stage_cases(Table& table) {
  Spec spec{.experts = 3, .top_k = 2, .hidden = 832, .intermediate = 192, .weights = WeightFormat::int4};
  spec.shared_intermediate = 256;
  add_deep_stage_case(table, "", spec);
  spec.shared_intermediate = 0;
  Spec gemm = spec;
  gemm.activation = Activation::none;
  gemm.gemm_only = gemm.zero_points = true;
  gemm.group_size = 64;
  gemm.weight_layout = WeightLayout::wna16;
  add_deep_stage_case(table, "Wna16", gemm);
  add_deep_stage_case(table, "Wna16Permuted", gemm, true);
  if (table.is_sample) return;
  gemm.weight_layout = WeightLayout::marlin;
  add_deep_stage_case(table, "Marlin", gemm);
  spec.dtype = spec.scale_dtype = DType::fp16;
  spec.intermediate = 256;
  for (const WeightFormat format : {WeightFormat::int4, WeightFormat::mxfp4, WeightFormat::nvfp4}) {
    spec.weights = format;
    add_deep_stage_case(table, "InFp16", spec);
  }
}

Layer with_compact(const Layer& layer, bool compact) {
  codegen::Program program = layer.program;
  program.config.compact = compact;
  return {codegen::generate(program.spec, program.target, program.config, layer.max_tokens), layer.max_tokens,
          layer.machine};
}

/// Five bits of mantissa are off by 0.007 of a value, in the mean square.
void check_compact_slots(const Layer& compact, const Layer& wide) {
  Call call = compact.call(compact.max_tokens, {.padded = true});
  const Tensor wide_output = wide.run(call).output;
  std::vector<std::vector<double>> expected;
  for (int row = 0; row < compact.max_tokens; ++row) expected.push_back(wide_output.row(row));
  expect_output_near(compact.run(call).output, expected, {.row = 0.009, .output = 0.008});
  compact.check(compact.call(5, {.seed = 1, .supplied_ids = true, .residual = true, .tiny_weights = true}));
  check_zero_rows_and_blocks(compact);
  check_nan_stays_nan(compact);
  check_bits_ignore_stale_buffers(compact);
}

/// The output is the bias, in which a column is a thousand times the seven that share its exponent.
void check_compact_range(const Layer& layer) {
  for (const double size : {1e-30, 1.0, 1e30}) {
    Call call = layer.call(1, {.supplied_ids = true});
    call.weights.fill_rows({1});
    call.input.fill_rows({0});
    call.down_bias.fill([&](int, int column) { return size * (column == 3 ? 1000 : 1 + column % 7 / 7.0); });
    const std::vector<double> expected = call.expected().front();
    for (std::size_t i = 0; const double actual : layer.run(call).output.row(0)) {
      const bool beside = i < 64 && i % 8 == 3;
      ASSERT_NEAR(actual / expected[i], 1, beside && i != 3 ? 0.25 : 0x1.4p-6) << "column " << i;
      ++i;
    }
  }
}

void add_compact_cases(Table& table) {
  constexpr int tokens = 150;
  const auto add = [&](const std::string& suite, const Spec& spec, const char* config, auto check) {
    const auto layers = [=](const codegen::Target& target) {
      const Layer layer{codegen::generate(spec, target, codegen::parse_config(config).value(), tokens), tokens};
      return std::vector{with_compact(layer, true), layer};
    };
    table.cases.push_back(
        {suite, wgmma, layers, [=](const std::vector<Layer>& both) { check(both[0], both[1]); }, spec.weights});
  };
  Spec spec{.experts = 2, .top_k = 1, .hidden = 512, .intermediate = 128, .weights = WeightFormat::fp8_block};
  spec.down_bias = true;
  add("CompactRange", spec, "wgmma:t128:256x128s4w8:256x128s4w8",
      [](const Layer& compact, const Layer&) { check_compact_range(compact); });
  spec = {.experts = 7, .top_k = 6, .hidden = 1024, .intermediate = 128, .weights = WeightFormat::fp8_block};
  spec.shared_intermediate = 128;
  add("CompactSlots", spec, "wgmma:t128:256x128s4w8:256x128s4w8", check_compact_slots);
  if (table.is_sample) return;
  add("CompactSlotsInPairs", spec, "wgmma:t64:256x128s3w8:256x128s3w8:copy:pair", check_compact_slots);
  spec = {.experts = 4, .top_k = 2, .hidden = 512, .intermediate = 240, .dtype = DType::fp16};
  spec.weights = WeightFormat::fp8_tensor;
  spec.activation = Activation::silu;
  add("CompactSlots", spec, "wgmma:t48:128x128s4w4:128x128s4w4", check_compact_slots);
}

/// One spec serves all of these, so that each format costs few kernels.
void add_cases_of_every_format(Table& table) {
  for (int turn = 0; const WeightFormat format : quantized_formats) {
    Spec spec{.experts = 4,
              .top_k = 2,
              .hidden = 200,
              .intermediate = 232,
              .dtype = turn++ % 2 == 0 ? DType::fp16 : DType::bf16,
              .renormalize = format < WeightFormat::int8,
              .routed_scale = 2.5F,
              .activation = Activation::swiglu_clamp,
              .activation_limit = 10};
    spec.scale_dtype = spec.dtype;
    spec = with_format(spec, format);
    table.add("Formats", spec, format_tokens, each_family, check_format);
    table.add("RoutedScale", spec, format_tokens, each_family, check_routed_scale);
    table.add("Clamp", spec, format_tokens, each_family, check_clamp);
    if (!table.is_sample || format == WeightFormat::fp8_block || format == WeightFormat::mxfp4) {
      table.add("StaleBuffers", spec, format_tokens, each_family, check_bits_ignore_stale_buffers);
    }
    if (codegen::packing_of(spec).is_integer())
      table.add("ScalesOfAnySign", spec, format_tokens, each_family, check_scales_of_any_sign);
    if (!codegen::is_bytewise(spec)) continue;
    table.add("ZeroRowsAndBlocks", spec, format_tokens, {wgmma}, check_zero_rows_and_blocks);
    spec.activation = Activation::swiglu;
    spec.activation_limit = Spec{}.activation_limit;
    table.cases.push_back(
        {"Quantizing", wgmma, [spec](const codegen::Target& target) { return gathering_and_copying(spec, target); },
         [](const std::vector<Layer>& layers) { std::ranges::for_each(layers, check_quantizing_closely); }, format});
  }
}

}  // namespace

Spec with_format(Spec spec, WeightFormat format) {
  spec.weights = format;
  const bool bytewise = codegen::is_bytewise(spec);
  spec.transposed &= format == WeightFormat::native;
  spec.interleaved &= format != WeightFormat::fp8_block;
  if (!codegen::packing_of(spec).is_integer() && format != WeightFormat::fp8_group) spec.group_size = Spec{}.group_size;
  spec.zero_points &= codegen::packing_of(spec).is_integer();
  spec.act_order &= codegen::packing_of(spec).is_integer();
  spec.static_scales &= bytewise;
  spec.quantized_input &= bytewise;
  spec.smoothing &= format == WeightFormat::int8_w8a8;
  if (spec.act_order) spec.shared_intermediate = 0;
  spec.shared_gate &= spec.shared_intermediate > 0 && !spec.quantized_input;

  const auto round_up = [](int& width, int unit) { width = codegen::ceil_div(width, unit) * unit; };
  for (int* width : {&spec.hidden, &spec.intermediate, &spec.shared_intermediate}) round_up(*width, bytewise ? 16 : 8);
  if (codegen::shared_slices(spec) > 1 && (codegen::is_packed(spec) || format == WeightFormat::fp8_block)) {
    round_up(spec.intermediate, bytewise ? device::scale_block : device::Packing::depth);
  }
  return spec;
}

void check_quantizing_closely(const Layer& layer) {
  const Spec& spec = layer.program.spec;
  // A shared expert's blocks start afresh in each slice, where the reference's run on.
  const bool same_blocks = codegen::shared_slices(spec) <= 1 || spec.intermediate % device::scale_block == 0;
  if (!codegen::quantizes_activations(spec, layer.program.config) || !is_linear_for_large_gates(spec.activation) ||
      !same_blocks)
    return;
  SCOPED_TRACE("against the reference that quantises too");
  Call call = lattice_call(layer);
  expect_output_near(layer.run(call).output, call.expected(reference::Activations::quantized),
                     reference::exact_tolerance);
}

void add_format_cases(Table& table) {
  add_cases_of_every_format(table);
  add_deep_stage_cases(table);
  add_compact_cases(table);
  table.add("Fp16ScalesInBf16",
            {.experts = 1,
             .top_k = 1,
             .hidden = 256,
             .intermediate = 64,
             .weights = WeightFormat::int8,
             .activation = Activation::relu2,
             .zero_points = true,
             .scale_dtype = DType::fp16},
            1, {few}, check_weights_are_rounded_once);
  table.add("NanStaysNan",
            {.experts = 2,
             .top_k = 1,
             .hidden = 256,
             .intermediate = 128,
             .weights = WeightFormat::int8_w8a8,
             .static_scales = true},
            2, each_family, check_nan_stays_nan);
  for (const Kernels& kernels : each_family) {
    table.add("OnesBesideALargeProduct",
              {.experts = 1,
               .top_k = 1,
               .hidden = 16384,
               .intermediate = 16,
               .weights = WeightFormat::fp8_tensor,
               .activation = Activation::silu,
               .quantized_input = kernels.family == codegen::Family::wgmma},
              1, {kernels}, check_ones_beside_a_large_product);
  }
}

}  // namespace moejit::cases
