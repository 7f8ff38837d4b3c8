#include <algorithm>

#include "codegen/names.hpp"
#include "codegen/spec.hpp"
#include "importing/format.hpp"
#include "models/model.hpp"

namespace moejit::models {
namespace {

/// fp8_block's weights are read in place, so a slice must start where a scale block does.
int width_unit(const Spec& spec) {
  if (spec.weights == WeightFormat::fp8_block) return device::scale_block;
  return codegen::is_bytewise(spec) ? 16 : 8;
}

void check_rank(std::string_view flag, int ranks, int rank) {
  if (ranks < 1) throw Failure(Fault::invalid_argument, "{} is {}; it must be at least 1", flag, ranks);
  if (rank < 0 || rank >= ranks) {
    throw Failure(Fault::invalid_argument, "{0}-rank is {1}; with {0} {2} it must be from 0 to {3}", flag, rank, ranks,
                  ranks - 1);
  }
}

/// Whether each of `parts` equal slices of a width can keep the checkpoint's scales.
bool keeps_scales(const Spec& spec, int whole, std::int64_t parts) {
  if (spec.weights == WeightFormat::fp8_block) return whole % (parts * device::scale_block) == 0;
  if (!codegen::is_packed(spec) || whole % parts != 0) return true;
  // The format may come from flags, which have not been checked yet.
  codegen::check_spec({.experts = 1,
                       .top_k = 1,
                       .hidden = 8,
                       .intermediate = 8,
                       .weights = spec.weights,
                       .group_size = spec.group_size});
  const int width = static_cast<int>(whole / parts);
  try {
    for (int first = 0; first < whole; first += width) importing::check_slice(spec, {first, width, whole});
    return true;
  } catch (const Failure&) {
    return false;
  }
}

/// One of `parts` equal parts of a field's value, which must be a multiple of `unit`. That is 1 for all but widths.
int split(Layer& layer, const std::string& field, int whole, std::string_view flag, std::int64_t parts, int unit) {
  const auto works = [&](std::int64_t count) {
    return whole % (unit * count) == 0 && (unit == 1 || keeps_scales(layer.spec, whole, count));
  };
  if (works(parts)) return static_cast<int>(whole / parts);
  constexpr int most_suggested = 2048;
  std::vector<int> possible{1};
  for (int count = 2; count <= std::min(whole / unit, most_suggested); ++count) {
    if (works(count)) possible.push_back(count);
  }
  const std::string source = layer.sources.contains(field) ? fmt::format(" (from {})", layer.sources[field]) : "";
  std::string reason = unit == device::scale_block ? ", the side of a scale block" : "";
  if (codegen::is_packed(layer.spec)) {
    reason = fmt::format(" and can be sliced exactly from {}'s scale groups", codegen::weights_name(layer.spec));
  }
  const std::string multiples = unit > 1 ? fmt::format(" that are multiples of {}{}", unit, reason) : "";
  throw Failure(Fault::invalid_argument, "{} is {}, but {} is {}{} and has no {} equal parts{}; use one of {}", flag,
                parts, field, whole, source, parts, multiples, fmt::join(possible, ", "));
}

void credit(Layer& layer, const std::string& field, std::string_view flag) {
  std::string& source = layer.sources[field];
  source += fmt::format("{}{}", source.empty() ? "" : " / ", flag);
}

}  // namespace

Layer shard(Layer layer, const Shard& rank) {
  check_rank("--tp", rank.tp, rank.tp_rank);
  check_rank("--ep", rank.ep, rank.ep_rank);
  Spec& spec = layer.spec;
  if (rank.tp > 1) {
    spec.intermediate = split(layer, "intermediate", spec.intermediate, "--tp", rank.tp, width_unit(spec));
    credit(layer, "intermediate", "--tp");
    if (spec.down_bias && rank.tp_rank > 0) {
      spec.down_bias = false;  // The sum over the ranks must hold it once
      layer.sources["down_bias"] = "--tp-rank";
    }
  }
  if (rank.ep > 1) {
    if (spec.local_experts != 0 || spec.first_expert != 0) {
      throw Failure(Fault::invalid_argument,
                    "--ep is {}, but local_experts or first_expert is set too; use only one way", rank.ep);
    }
    spec.local_experts = split(layer, "experts", spec.experts, "--ep", rank.ep, 1);
    spec.first_expert = spec.expert_map ? 0 : rank.ep_rank * spec.local_experts;
    credit(layer, "local_experts", "--ep");
    if (!spec.expert_map) credit(layer, "first_expert", "--ep-rank");
  }
  const std::int64_t ranks = std::int64_t{rank.tp} * rank.ep;
  if (ranks > 1 && !keeps_scales(spec, spec.shared_intermediate, ranks)) {
    leave_out_shared_expert(layer, fmt::format("{} equal parts of it would cut a scale block", ranks));
  }
  if (ranks > 1 && spec.shared_intermediate > 0) {
    spec.shared_intermediate =
        split(layer, "shared_intermediate", spec.shared_intermediate, "--tp x --ep", ranks, width_unit(spec));
    if (rank.tp > 1) credit(layer, "shared_intermediate", "--tp");
    if (rank.ep > 1) credit(layer, "shared_intermediate", "--ep");
  }
  return layer;
}

}  // namespace moejit::models
