// Ranks that each hold part of a layer must sum to the whole.
#include "tests/cases/table.hpp"

namespace moejit::cases {
namespace {

constexpr int shard_tokens = 12;

void expect_ranks_sum_to(Call whole, int ranks, const reference::Tolerance& tolerance,
                         const std::function<Call(int rank)>& run_rank) {
  Tensor sums(DType::fp32, whole.input.rows, whole.spec.hidden);
  sums.fill_rows({0});
  for (int rank = 0; rank < ranks; ++rank) {
    const Tensor part = run_rank(rank).output;
    sums.fill([&](int row, int column) { return sums.get(row, column) + part.get(row, column); });
  }
  expect_output_near(sums, whole.expected(), tolerance);
}

/// The rank's call with the whole layer's tokens.
Call rank_call(const Layer& layer, const Call& whole, const Form& form = {}) {
  Call call = layer.call(shard_tokens, form);
  call.input = whole.input;
  call.logits = whole.logits;
  return call;
}

void check_tensor_parallel(const Layer& layer) {
  constexpr int ranks = 8;
  const int width = layer.program.spec.intermediate;
  Spec spec = layer.program.spec;
  spec.intermediate *= ranks;
  const Call whole(spec, layer.max_tokens);
  expect_ranks_sum_to(whole, ranks, layer.tolerance(), [&](int rank) {
    Call call = rank_call(layer, whole);
    call.gate_up.fill([&](int row, int column) {
      return whole.gate_up.get((row / width * ranks + rank) * width + row % width, column);
    });
    call.down.fill([&](int row, int column) { return whole.down.get(row, rank * width + column); });
    return layer.run(call);
  });
}

void check_quantized_halves(const Layer& layer) {
  Spec spec = layer.program.spec;
  spec.intermediate *= 2;
  const Call whole(spec, layer.max_tokens);
  expect_ranks_sum_to(whole, 2, layer.tolerance(),
                      [&](int rank) { return layer.run(rank_call(layer, whole, {.rank = rank, .ranks = 2})); });
}

/// The first rank holds experts 0 to 2 as a range, the second 3 to 5 as a range, and the third 7 and 6 by a map.
std::vector<Layer> expert_parallel_layers(const codegen::Target& target, const Kernels& kernels) {
  std::vector<Layer> layers;
  for (int rank = 0; rank < 3; ++rank) {
    Spec spec = plain;
    spec.expert_map = rank == 2;
    spec.local_experts = spec.expert_map ? 2 : 3;
    spec.first_expert = spec.expert_map ? 0 : 3 * rank;
    layers.push_back(make_layer(spec, target, kernels, shard_tokens));
  }
  return layers;
}

void check_expert_parallel(const std::vector<Layer>& layers) {
  const Call whole(plain, layers.front().max_tokens);
  expect_ranks_sum_to(whole, static_cast<int>(layers.size()), reference::exact_tolerance, [&](int rank) {
    Call call = rank_call(layers[rank], whole);
    call.expert_map.fill_rows({-1, -1, -1, -1, -1, -1, 1, 0});
    const auto take = [&](Tensor& mine, const Tensor& all) {
      const int expert_rows = all.rows / plain.experts;
      mine.fill([&](int row, int column) {
        const int local = row / expert_rows;
        const int expert = call.spec.expert_map ? 7 - local : call.spec.first_expert + local;
        return all.get(expert * expert_rows + row % expert_rows, column);
      });
    };
    take(call.gate_up, whole.gate_up);
    take(call.down, whole.down);
    return layers[rank].run(call);
  });
}

}  // namespace

void add_shard_cases(Table& table) {
  table.add("TensorParallel", {.experts = 4, .top_k = 2, .hidden = 64, .intermediate = 192}, shard_tokens, each_family,
            check_tensor_parallel);
  for (std::size_t turn = 0; const WeightFormat format : quantized_formats) {
    if (table.is_sample && format != WeightFormat::int4) continue;
    // At 320 the second rank starts inside a group of 128, which only fp8_block cannot follow.
    const int width = format == WeightFormat::fp8_block ? 384 : 320;
    table.add("TensorParallel", {.experts = 4, .top_k = 2, .hidden = 64, .intermediate = width, .weights = format},
              shard_tokens, {each_family[turn++ % each_family.size()]}, check_quantized_halves);
  }
  for (const Kernels& kernels : each_family) {
    table.cases.push_back({"ExpertParallel", kernels,
                           [kernels](const codegen::Target& target) { return expert_parallel_layers(target, kernels); },
                           check_expert_parallel});
  }
}

}  // namespace moejit::cases
