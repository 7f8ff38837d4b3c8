// Lets check_transformers.py run the reference on a layer that the config reader describes.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "models/model.hpp"
#include "reference/layer.hpp"

using moejit::device::Type;
using moejit::device::u16;

/// Contiguous tensors; the script has the same struct.
struct Tensors {
  u16 *input, *gate_up, *down, *gate_up_bias, *down_bias, *shared_gate_up, *shared_down, *shared_gate;
  float *logits, *selection_bias, *expert_scales;
  long long *token_ids, *hash_table;
  double* output;
};

/// The shared expert's width in the `nth` Spec of a layer; -1 if the layer has no such Spec, and -2 for an error.
/// It fills the output unless there are no tokens.
extern "C" [[gnu::visibility("default")]] int run_layer(const char* config, int index, int nth, int tokens,
                                                        int vocabulary, const Tensors* tensors) try {
  std::vector<moejit::Spec> specs;
  for (const moejit::models::Layer& layer : moejit::models::read_model(config).layers) {
    if (std::ranges::count(layer.indices, index) > 0) specs.push_back(layer.spec);
  }
  if (nth >= std::ssize(specs)) return -1;
  const moejit::Spec& spec = specs[nth];

  moejit::device::Args args{};
  args.tokens = tokens;
  args.logits = {tensors->logits, spec.experts, Type::fp32};
  args.input = {tensors->input, spec.hidden};
  args.gate_up = tensors->gate_up;
  args.down = tensors->down;
  args.gate_up_bias = tensors->gate_up_bias;
  args.down_bias = tensors->down_bias;
  args.shared_gate_up = tensors->shared_gate_up;
  args.shared_down = tensors->shared_down;
  args.shared_gate = tensors->shared_gate;
  args.selection_bias = {tensors->selection_bias, 0, Type::fp32};
  args.expert_scales = {tensors->expert_scales, 0, Type::fp32};
  args.token_ids = {tensors->token_ids, 1, Type::int64};
  args.hash_table = {tensors->hash_table, spec.top_k, Type::int64};
  args.vocabulary = vocabulary;

  std::vector<int> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  double* output = tensors->output;
  for (const auto& row : moejit::reference::output_rows(spec, args, rows, std::memcpy)) {
    output = std::ranges::copy(row, output).out;
  }
  return spec.shared_intermediate;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return -2;
}
