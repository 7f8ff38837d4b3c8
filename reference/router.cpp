#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "codegen/spec.hpp"
#include "reference/formulas.hpp"
#include "reference/layer.hpp"
#include "reference/matrix.hpp"

namespace moejit::reference {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
using Ids = std::vector<long long>;

Ids first_ids(int count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

/// The `count` ids with the largest keys, best first. Ties go to the lower id, and NaN ranks with -infinity.
Ids best(Ids ids, const Vector& keys, int count) {
  std::ranges::sort(ids, {}, [&](long long id) { return std::pair(std::isnan(keys[id]) ? infinity : -keys[id], id); });
  ids.resize(count);
  return ids;
}

bool is_expert(const Spec& spec, long long id) { return id >= 0 && id < spec.experts; }

/// The softmax of the logits of `among`; 0 for the others.
Vector softmax(const Vector& logits, const Ids& among) {
  double largest = -infinity;
  for (const long long id : among) largest = std::max(largest, logits[id]);
  Vector shares(logits.size());
  for (const long long id : among) shares[id] = std::exp(logits[id] - largest);
  const double sum = std::reduce(shares.begin(), shares.end());
  for (const long long id : among) shares[id] /= sum;
  return shares;
}

Vector scores_of(const Spec& spec, Vector logits) {
  switch (spec.router) {
    case Router::sigmoid_grouped:
    case Router::sigmoid_bias:
    case Router::sigmoid_on_input: std::ranges::transform(logits, logits.begin(), sigmoid); return logits;
    case Router::sqrtsoftplus: std::ranges::transform(logits, logits.begin(), sqrt_softplus); return logits;
    default: return softmax(logits, first_ids(spec.experts));
  }
}

Ids experts_of_best_groups(const Spec& spec, const Vector& keys) {
  if (spec.groups == 1) return first_ids(spec.experts);
  const int size = spec.experts / spec.groups;
  const auto members = [size](long long group) {
    Ids ids = first_ids(size);
    for (long long& id : ids) id += group * size;
    return ids;
  };
  Vector group_keys(spec.groups);
  for (int group = 0; group < spec.groups; ++group) {
    const int counted = spec.router == Router::sigmoid_grouped ? 2 : 1;
    for (const long long id : best(members(group), keys, counted)) group_keys[group] += keys[id];
  }
  Ids kept;
  for (const long long group : best(first_ids(spec.groups), group_keys, spec.top_groups)) {
    std::ranges::copy(members(group), std::back_inserter(kept));
  }
  return kept;
}

Ids choose(const Spec& spec, const device::Args& args, int token, const Vector& logits, const Fetch& fetch) {
  if (spec.hash_routing) {
    const long long token_id = read_integers(args.token_ids, token, 1, fetch)[0];
    const bool listed = token_id >= 0 && token_id < args.vocabulary;
    return listed ? read_integers(args.hash_table, token_id, spec.top_k, fetch) : Ids(spec.top_k, -1);
  }
  Vector keys = logits;
  if (codegen::uses_selection_bias(spec)) {
    const Vector bias = read_floats(args.selection_bias, 0, spec.experts, 0, fetch);
    std::ranges::transform(scores_of(spec, logits), bias, keys.begin(), std::plus{});
  }
  return best(experts_of_best_groups(spec, keys), keys, spec.top_k);
}

/// Each winner gets its share of a softmax over the experts that are left and within the jitter of it.
Vector sparsemixer_scores(const Spec& spec, const Vector& logits, const Ids& winners) {
  Vector scores(logits.size());
  Ids left = first_ids(spec.experts);
  for (const long long winner : winners) {
    // In fp32, as the model does it: a ratio of 16-bit logits can be exactly twice the jitter, which is not beyond it.
    const auto top = static_cast<float>(logits[winner]);
    Ids near = left;
    std::erase_if(near, [&](long long id) {
      const auto logit = static_cast<float>(logits[id]);
      return (top - logit) / std::max(std::abs(logit), top) > 2 * spec.jitter;
    });
    scores[winner] = softmax(logits, near)[winner];
    std::erase(left, winner);
  }
  return scores;
}

Vector scores_given_choice(const Spec& spec, const Vector& logits, Ids chosen) {
  std::erase_if(chosen, [&](long long id) { return !is_expert(spec, id); });
  if (spec.router == Router::sparsemixer) return sparsemixer_scores(spec, logits, chosen);
  return spec.router == Router::topk_then_softmax ? softmax(logits, chosen) : scores_of(spec, logits);
}

double divisor(const Spec& spec, double sum) {
  if (spec.router == Router::sparsemixer || spec.router == Router::sigmoid_on_input) return 1;
  if (!spec.renormalize && spec.router != Router::topk_then_softmax) return 1;
  if (spec.router == Router::sigmoid_grouped || spec.router == Router::sqrtsoftplus) return sum + 1e-20;
  if (spec.router == Router::softmax_bias) sum = std::max<double>(sum, spec.norm_floor);
  return sum > 0 ? sum : 1;
}

std::vector<Choice> route_by_logits(const Spec& spec, const device::Args& args, int token, const Fetch& fetch) {
  const Vector logits = read_floats(args.logits, token, spec.experts, 0, fetch);
  const Ids ids = choose(spec, args, token, logits, fetch);
  const Vector scores = scores_given_choice(spec, logits, ids);
  const Vector scales =
      read_floats(spec.router == Router::gemma4 ? args.expert_scales : device::Table{}, 0, spec.experts, 1, fetch);

  double sum = 0;
  for (const long long id : ids) sum += is_expert(spec, id) ? scores[id] : 0;
  std::vector<Choice> choices;
  for (const long long id : ids) {
    choices.push_back({id, is_expert(spec, id) ? scores[id] / divisor(spec, sum) * spec.routed_scale * scales[id] : 0});
  }
  return choices;
}

/// In the sorted and batched layouts a row's place says which expert it is with, if any.
std::vector<Choice> route_by_place(const Spec& spec, const device::Args& args, int row, const Fetch& fetch) {
  const std::vector<int> counts = read(args.counts, codegen::local_experts(spec), fetch);
  const bool batched = spec.layout == Layout::batched;
  int first = 0;
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    const int count = std::clamp(counts[expert], 0, batched ? args.batch_rows : args.tokens - first);
    if (row >= first && row < first + count) {
      return {{spec.first_expert + expert, read_floats(args.weights, row, 1, 1, fetch)[0]}};
    }
    first += batched ? args.batch_rows : count;
  }
  return {};
}

/// Drops the choices that are not this rank's experts, and renumbers the others.
std::vector<Choice> local_choices(const Spec& spec, const device::Args& args, std::span<const Choice> choices,
                                  const Fetch& fetch) {
  std::vector<Choice> kept;
  for (const auto [id, weight] : choices) {
    if (!is_expert(spec, id)) continue;
    const long long local = spec.expert_map ? read(args.expert_map + id, 1, fetch)[0] : id - spec.first_expert;
    if (local >= 0 && local < codegen::local_experts(spec)) kept.push_back({local, weight});
  }
  return kept;
}

/// Each slot's local expert, or -1 for a slot that no block of a local expert lists.
std::vector<int> listed_experts(const Spec& spec, const device::Args& args, const Fetch& fetch) {
  const device::SlotBlocks& blocks = args.blocks;
  const int used =
      blocks.used == nullptr ? blocks.entries : std::clamp(read(blocks.used, 1, fetch)[0], 0, blocks.entries);
  std::vector<int> experts(output_height(spec, args.tokens), -1);
  const std::vector<int> owners = read(blocks.experts, codegen::ceil_div(used, blocks.block_rows), fetch);
  for (int entry = 0; const int slot : read(blocks.slots, used, fetch)) {
    const int owner = owners[entry++ / blocks.block_rows];
    if (slot >= 0 && slot < std::ssize(experts) && owner >= 0 && owner < codegen::local_experts(spec))
      experts[slot] = owner;
  }
  return experts;
}

/// The input row that the scatter stores at each output row, or -1.
std::vector<int> scattered_rows(const Spec& spec, const device::Args& args, const Fetch& fetch) {
  std::int64_t counted = 0;
  for (const int count : read(args.counts, codegen::local_experts(spec), fetch)) counted += std::max(count, 0);
  std::vector<int> rows(args.output_height, -1);
  for (int row = 0; const int place : read(args.output_rows, std::min<std::int64_t>(counted, args.tokens), fetch)) {
    if (place >= 0 && place < args.output_height) rows[place] = row;
    ++row;
  }
  return rows;
}

std::vector<RowSource> sources_of_slots(const Spec& spec, const device::Args& args, std::span<const int> slots,
                                        const Fetch& fetch) {
  const std::vector<int> listed = args.blocks.slots != nullptr ? listed_experts(spec, args, fetch) : std::vector<int>();
  std::vector<RowSource> sources;
  for (const int slot : slots) {
    const auto [token, choice] = std::div(slot, spec.top_k);
    RowSource& source = sources.emplace_back(RowSource{token});
    if (listed.empty()) {
      source.choices = local_choices(spec, args, std::array{route(spec, args, token, fetch)[choice]}, fetch);
    } else if (listed[slot] >= 0) {
      source.choices = {{listed[slot], read_floats(args.weights, token, spec.top_k, 1, fetch)[choice]}};
    }
  }
  return sources;
}

}  // namespace

std::vector<RowSource> sources_of(const Spec& spec, const device::Args& args, std::span<const int> rows,
                                  const Fetch& fetch) {
  if (spec.gemm_only && spec.layout == Layout::tokens) return sources_of_slots(spec, args, rows, fetch);
  const std::vector<int> scattered =
      args.output_rows != nullptr ? scattered_rows(spec, args, fetch) : std::vector<int>();
  std::vector<RowSource> sources;
  for (const int row : rows) {
    const int input_row = scattered.empty() ? row : scattered[row];
    const std::vector<Choice> choices = input_row < 0 ? std::vector<Choice>() : route(spec, args, input_row, fetch);
    sources.push_back({choices.empty() ? -1 : input_row, local_choices(spec, args, choices, fetch)});
  }
  return sources;
}

std::vector<Choice> route(const Spec& spec, const device::Args& args, int token, const Fetch& fetch) {
  if (spec.layout != Layout::tokens) return route_by_place(spec, args, token, fetch);
  if (args.ids.data == nullptr) return route_by_logits(spec, args, token, fetch);
  std::vector<Choice> choices(spec.top_k);
  std::ranges::transform(read_integers(args.ids, token, spec.top_k, fetch),
                         read_floats(args.weights, token, spec.top_k, 1, fetch), choices.begin(),
                         [](long long id, double weight) {
                           return Choice{id, weight};
                         });
  return choices;
}

}  // namespace moejit::reference
