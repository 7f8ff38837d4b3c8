// Every router, activation and layout in every family. Each spec has several features, so that few kernels are needed.
#include <gtest/gtest.h>

#include <cmath>

#include "codegen/spec.hpp"
#include "tests/cases/table.hpp"

namespace moejit::cases {
namespace {

constexpr int feature_tokens = 70;

// clang-format off
constexpr Spec feature_specs[] = {
    {.experts = 12, .top_k = 3, .hidden = 136, .intermediate = 72, .dtype = DType::fp16, .router = Router::softmax,
     .renormalize = false, .activation = Activation::swiglu, .shared_intermediate = 144, .shared_gate = true},
    {.experts = 6, .top_k = 4, .hidden = 200, .intermediate = 88, .router = Router::topk_then_softmax,
     .activation = Activation::swiglu_oai, .activation_limit = 3, .interleaved = true, .transposed = true,
     .gate_up_bias = true, .down_bias = true},
    {.experts = 40, .top_k = 6, .hidden = 64, .intermediate = 40, .router = Router::softmax_group_max,
     .renormalize = false, .routed_scale = 16, .groups = 8, .top_groups = 3, .activation = Activation::swiglu_step,
     .activation_limit = 2, .shared_intermediate = 24},
    {.experts = 96, .top_k = 8, .hidden = 72, .intermediate = 32, .router = Router::sigmoid_grouped,
     .routed_scale = 2.5F, .groups = 8, .top_groups = 4, .activation = Activation::relu2, .shared_intermediate = 72,
     .local_experts = 24, .first_expert = 40},
    {.experts = 33, .top_k = 4, .hidden = 96, .intermediate = 64, .dtype = DType::fp16, .router = Router::sigmoid_bias,
     .activation = Activation::situ, .interleaved = true, .gate_up_bias = true, .shared_intermediate = 64,
     .local_experts = 16, .expert_map = true},
    {.experts = 16, .top_k = 3, .hidden = 128, .intermediate = 56, .router = Router::sqrtsoftplus, .routed_scale = 1.5F,
     .activation = Activation::swiglu_clamp, .activation_limit = 2.5F, .down_bias = true, .shared_intermediate = 56},
    {.experts = 10, .top_k = 2, .hidden = 88, .intermediate = 136, .dtype = DType::fp16, .router = Router::softmax_bias,
     .norm_floor = 0.4F, .activation = Activation::gelu, .transposed = true, .gate_up_bias = true},
    {.experts = 5, .top_k = 1, .hidden = 264, .intermediate = 72, .router = Router::sigmoid_on_input,
     .activation = Activation::swiglu, .transposed = true, .gate_up_bias = true, .down_bias = true,
     .shared_intermediate = 104},
    {.experts = 9, .top_k = 3, .hidden = 80, .intermediate = 48, .router = Router::gemma4,
     .activation = Activation::geglu_tanh, .interleaved = true},
    {.experts = 16, .top_k = 2, .hidden = 64, .intermediate = 80, .router = Router::sparsemixer, .jitter = 0.2F,
     .activation = Activation::gelu_tanh, .down_bias = true},
    {.experts = 14, .top_k = 4, .hidden = 72, .intermediate = 64, .router = Router::sqrtsoftplus, .hash_routing = true,
     .activation = Activation::silu, .shared_intermediate = 40, .shared_gate = true},
};
// clang-format on

void check_ties(const Layer& layer) {
  Call call = layer.call(8, {.seed = 2, .floats = DType::bf16, .integers = DType::int64, .padded = true});
  call.logits.fill_from({-1, -0.0, 0, 2}, 3);
  call.logits.set_row(0, {0.5});
  call.selection_bias.fill_from({0, 0, 0.125}, 4);
  layer.check(call);
}

/// Engines switch experts off with a logit of minus infinity.
void check_masked_experts(const Layer& layer) {
  Call call = layer.call(3, {.seed = 6});
  call.logits.fill([&](int row, int id) { return (row + id) % 3 == 0 ? -INFINITY : call.logits.get(row, id); });
  layer.check(call);
}

void check_wild_hash_ids(const Layer& layer) {
  Call call = layer.call(8, {.seed = 5, .integers = DType::int64});
  const std::array<double, 4> token_ids{-1, 0x1p32, 1, static_cast<double>(call.hash_table.rows)};
  call.token_ids.fill([&](int row, int) { return token_ids[row % token_ids.size()]; });
  call.hash_table.set_row(1, {3, -7, 0x1p32, static_cast<double>(call.spec.experts)});
  layer.check(call);
}

double gain_that_clamps(const Layer& layer) { return layer.program.spec.activation == Activation::situ ? 12 : 3; }

void check_features(const Layer& layer) {
  layer.check(layer.call(feature_tokens, {.gain = gain_that_clamps(layer)}));
  layer.check(layer.call(3, {.seed = 1, .floats = DType::fp16, .supplied_ids = true, .residual = true}));
  check_ties(layer);
  check_masked_experts(layer);
  check_bad_rows_harm_only_themselves(layer);
  if (layer.program.spec.hash_routing) check_wild_hash_ids(layer);
}

void check_row_counts(const Layer& layer) {
  layer.check(layer.call(layer.max_tokens, {.supplied_ids = true, .padded = true}));
  constexpr double most = std::numeric_limits<int>::max();
  for (const std::vector<double>& counts : std::vector<std::vector<double>>{
           {5, 0, 0, 3}, {0, 0, 0, 0}, {-3, 7, -most - 1, 2}, {2, most, most, 5}, {most, most, most, most}}) {
    SCOPED_TRACE(fmt::format("counts {}", counts));
    Call call = layer.call(40);
    call.counts.set_row(0, counts);
    layer.check(call);
  }
}

void check_batch_invariance(const std::vector<Layer>& layers) {
  const Call batch = layers.back().call(feature_tokens);
  const Call whole = layers.back().check(batch);
  for (const Layer& layer : layers) {
    for (const int tokens : {1, 9, feature_tokens}) {
      SCOPED_TRACE(fmt::format("{} tokens with {}", tokens, codegen::to_string(layer.program.config)));
      // The same weights, and the same first token as the last of other tokens.
      Call call = layer.call(tokens);
      const int last = call.input.rows - 1;
      call.input.fill_from({-1, 0.5, 2}, tokens);
      call.input.set_row(last, batch.input.row(0));
      call.logits.set_row(last, batch.logits.row(0));
      EXPECT_EQ(layer.run(call).output.row(last), whole.output.row(0));
    }
  }
}

/// One layer for each family among the candidates, and for each of a few tiles.
std::vector<Layer> invariant_layers(const codegen::Target& target, WeightFormat format) {
  const Spec spec = with_format({.experts = 6,
                                 .top_k = 3,
                                 .hidden = 520,
                                 .intermediate = 136,
                                 .shared_intermediate = 72,
                                 .batch_invariant = true},
                                format);
  std::vector<Layer> layers;
  for (const Kernels& kernels : {few, wgmma, stream}) {
    const std::size_t configs = configs_of(spec, target, kernels.family, 1).size();
    for (std::size_t i = 0; i < std::min<std::size_t>(configs, 3); ++i) {
      layers.push_back(make_layer(spec, target, kernels, feature_tokens, i * configs / 3));
    }
  }
  return layers;
}

/// Each format meets all of these, each with another of `feature_specs`. It ignores the options that are not its own.
struct Pairing {
  Kernels kernels;
  int group_size;
  bool zero_points;
  bool other_scale_dtype;
  bool act_order;
  bool static_scales;
  bool quantized_input;
  bool smoothing;
};

// clang-format off
constexpr Pairing pairings[std::size(feature_specs)] = {
    // kernels        group  zeros  dtype  order  static input  smooth
    {wgmma,           32,    true,  false, false, true,  false, true},
    {few,             32,    true,  true,  false, true,  false, false},
    {stream,          32,    false, true,  true,  true,  true,  false},
    {wgmma,           64,    false, true,  true,  false, true,  false},
    {few,             64,    false, false, false, false, false, true},
    {stream,          64,    true,  false, false, false, true,  true},
    {wgmma,           0,     true,  true,  false, true,  true,  false},
    {portable_few,    0,     true,  false, false, true,  false, true},
    {stream,          0,     true,  false, false, true,  false, false},
    {wgmma,           128,   true,  false, false, false, false, true},
    {portable_stream, 128,   true,  true,  true,  false, false, false},
};
// clang-format on

Spec paired(Spec spec, WeightFormat format, const Pairing& pairing) {
  // More than one block of scales each way, in few enough experts to be quick.
  spec.hidden += device::scale_block;
  spec.intermediate += device::scale_block / 2;
  if (spec.shared_intermediate > 0) spec.shared_intermediate += 2 * spec.shared_intermediate / 16 * 8;
  if (codegen::local_experts(spec) > 10) spec.local_experts = 6;
  spec.group_size = pairing.group_size;
  spec.zero_points = pairing.zero_points;
  spec.scale_dtype = (spec.dtype == DType::bf16) == pairing.other_scale_dtype ? DType::fp16 : DType::bf16;
  spec.act_order = pairing.act_order;
  spec.static_scales = pairing.static_scales;
  spec.quantized_input = pairing.quantized_input;
  spec.smoothing = pairing.smoothing;
  return with_format(spec, format);
}

void check_pair(const Layer& layer) {
  layer.check(layer.call(layer.max_tokens, {.padded = true, .residual = true, .gain = gain_that_clamps(layer)}));
  check_bad_rows_harm_only_themselves(layer);
  check_quantizing_closely(layer);
}

std::string suite_of(const Spec& spec) {
  return fmt::format("Features_{}_{}", codegen::name_of(spec.router), codegen::name_of(spec.activation));
}

constexpr Spec sorted_spec{.experts = 4, .top_k = 1, .hidden = 72, .intermediate = 40, .layout = Layout::sorted};
constexpr Spec batched_spec{.experts = 9,
                            .top_k = 1,
                            .hidden = 136,
                            .intermediate = 64,
                            .down_bias = true,
                            .local_experts = 4,
                            .first_expert = 3,
                            .layout = Layout::batched};

/// Each pairing is sampled with one bytewise format, and with a packed one that is most often int4 or int8.
bool is_sampled(WeightFormat format, std::size_t pairing) {
  using enum WeightFormat;
  return format == std::array{int8_w8a8, fp8_tensor, fp8_channel, fp8_block}[pairing % 4] ||
         format == std::array{int4, int8, int4, int8, mxfp4, int8, int4, int4, nvfp4}[pairing % 9];
}

void add_format_pairs(Table& table) {
  constexpr std::size_t count = std::size(pairings);
  for (std::size_t f = 0; f < quantized_formats.size(); ++f) {
    const WeightFormat format = quantized_formats[f];
    for (std::size_t p = 0; p < count; ++p) {
      if (table.is_sample && !is_sampled(format, p)) continue;
      const Spec& features = feature_specs[(p + 4 * f) % count];
      // Up to 32 tokens, one kernel both routes and sorts, which saves a compile.
      table.add(suite_of(features), paired(features, format, pairings[p]), p % 4 == 0 ? 40 : 32, {pairings[p].kernels},
                check_pair, p + f);
    }
    for (std::size_t layout = 0; layout < 2; ++layout) {
      if (table.is_sample && f % 3 != 1 + layout) continue;
      Pairing pairing = pairings[(f + 3 * layout) % count];
      pairing.kernels = sorting_families[(f / 2 + layout) % 2];
      table.add(layout == 0 ? "Sorted" : "Batched", paired(layout == 0 ? sorted_spec : batched_spec, format, pairing),
                100, {pairing.kernels}, [](const Layer& layer) {
                  check_row_counts(layer);
                  check_quantizing_closely(layer);
                });
    }
  }
}

}  // namespace

void add_feature_cases(Table& table) {
  for (std::size_t i = 0; const Spec& spec : feature_specs) {
    std::vector<Kernels> kernels = each_family;
    if (!table.is_sample || i % 4 == 1) kernels.push_back(i % 3 == 2 ? portable_few : portable_stream);
    table.add(suite_of(spec), spec, feature_tokens, kernels, check_features, i++);
  }
  table.add("Sorted", sorted_spec, 300, sorting_families, check_row_counts);
  table.add("Batched", batched_spec, 300, sorting_families, check_row_counts);
  add_format_pairs(table);
  for (const WeightFormat format : {WeightFormat::native, WeightFormat::fp8_block, WeightFormat::int4}) {
    if (table.is_sample && format == WeightFormat::int4) continue;
    table.cases.push_back({"BatchInvariant", stream,
                           [format](const codegen::Target& target) { return invariant_layers(target, format); },
                           check_batch_invariance, format});
  }
}

}  // namespace moejit::cases
