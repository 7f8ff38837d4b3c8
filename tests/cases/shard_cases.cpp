// Ranks that each hold part of a layer must sum to the whole.
#include <cstring>
#include <numeric>

#include "reference/layer.hpp"
#include "tests/cases/table.hpp"

namespace moejit::cases {
namespace {

constexpr int shard_tokens = 12;

void expect_ranks_sum_to(Call whole, int ranks, const std::function<Call(int rank)>& run_rank) {
  Tensor sums(DType::fp32, whole.input.rows, whole.spec.hidden);
  sums.fill_rows({0});
  for (int rank = 0; rank < ranks; ++rank) {
    const Tensor part = run_rank(rank).output;
    sums.fill([&](int row, int column) { return sums.get(row, column) + part.get(row, column); });
  }
  std::vector<int> rows(sums.rows);
  std::iota(rows.begin(), rows.end(), 0);
  const auto expected = reference::output_rows(whole.spec, whole.host_args(), rows, std::memcpy);
  for (const int row : rows) expect_row_near(row, sums.row(row), expected[row]);
}

/// The rank's call with the whole layer's tokens, and weights still to be filled in.
Call rank_call(const Layer& layer, const Call& whole) {
  Call call = layer.call(shard_tokens);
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
  expect_ranks_sum_to(whole, ranks, [&](int rank) {
    Call call = rank_call(layer, whole);
    call.gate_up.fill([&](int row, int column) {
      return whole.gate_up.get((row / width * ranks + rank) * width + row % width, column);
    });
    call.down.fill([&](int row, int column) { return whole.down.get(row, rank * width + column); });
    return layer.run(call);
  });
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
  expect_ranks_sum_to(whole, static_cast<int>(layers.size()), [&](int rank) {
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
  for (const Kernels& kernels : each_family) {
    table.cases.push_back({"ExpertParallel", kernels,
                           [kernels](const codegen::Target& target) { return expert_parallel_layers(target, kernels); },
                           check_expert_parallel});
  }
}

}  // namespace moejit::cases
