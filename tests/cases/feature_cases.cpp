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

void check_wild_hash_ids(const Layer& layer) {
  Call call = layer.call(8, {.seed = 5, .integers = DType::int64});
  const std::array<double, 4> token_ids{-1, 0x1p32, 1, static_cast<double>(call.hash_table.rows)};
  call.token_ids.fill([&](int row, int) { return token_ids[row % token_ids.size()]; });
  call.hash_table.set_row(1, {3, -7, 0x1p32, static_cast<double>(call.spec.experts)});
  layer.check(call);
}

void check_features(const Layer& layer) {
  const double gain = layer.program.spec.activation == Activation::situ ? 12 : 3;  // Enough to reach every clamp
  layer.check(layer.call(feature_tokens, {.gain = gain}));
  layer.check(layer.call(3, {.seed = 1, .floats = DType::fp16, .supplied_ids = true, .residual = true}));
  check_ties(layer);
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
std::vector<Layer> invariant_layers(const codegen::Target& target) {
  constexpr Spec spec{
      .experts = 6, .top_k = 3, .hidden = 520, .intermediate = 136, .shared_intermediate = 72, .batch_invariant = true};
  std::vector<Layer> layers;
  for (const Kernels& kernels : {few, wgmma, stream}) {
    const std::size_t configs = configs_of(spec, target, kernels.family, 1).size();
    for (std::size_t i = 0; i < std::min<std::size_t>(configs, 3); ++i) {
      layers.push_back(make_layer(spec, target, kernels, feature_tokens, i * configs / 3));
    }
  }
  return layers;
}

}  // namespace

void add_feature_cases(Table& table) {
  for (std::size_t i = 0; const Spec& spec : feature_specs) {
    std::vector<Kernels> kernels = each_family;
    kernels.push_back(i % 3 == 2 ? portable_few : portable_stream);
    table.add(fmt::format("Features_{}_{}", codegen::name_of(spec.router), codegen::name_of(spec.activation)), spec,
              feature_tokens, kernels, check_features, i++);
  }
  table.add("Sorted", {.experts = 4, .top_k = 1, .hidden = 72, .intermediate = 40, .layout = Layout::sorted}, 300,
            sorting_families, check_row_counts);
  table.add("Batched",
            {.experts = 9,
             .top_k = 1,
             .hidden = 136,
             .intermediate = 64,
             .down_bias = true,
             .local_experts = 4,
             .first_expert = 3,
             .layout = Layout::batched},
            300, sorting_families, check_row_counts);
  table.cases.push_back({"BatchInvariant", stream, invariant_layers, check_batch_invariance});
}

}  // namespace moejit::cases
