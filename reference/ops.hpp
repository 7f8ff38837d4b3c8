// The plain versions of the stand-alone ops that are not parts of layer.hpp already.
#pragma once

#include "codegen/spec.hpp"
#include "reference/formulas.hpp"
#include "reference/matrix.hpp"

namespace moejit::reference {

/// Each local expert's slots, in ascending order.
[[nodiscard]] inline std::vector<std::vector<int>> slots_by_expert(const Spec& spec, const Vector& ids,
                                                                   const Vector& expert_map) {
  std::vector<std::vector<int>> lists(codegen::local_experts(spec));
  for (int slot = 0; slot < std::ssize(ids); ++slot) {
    if (ids[slot] < 0 || ids[slot] >= spec.experts) continue;
    const double local = spec.expert_map ? expert_map[static_cast<int>(ids[slot])] : ids[slot] - spec.first_expert;
    if (local >= 0 && local < codegen::local_experts(spec)) lists[static_cast<int>(local)].push_back(slot);
  }
  return lists;
}

/// The lists end to end, each padded to whole blocks with -1. Token index has blocks of one row.
struct Blocks {
  std::vector<int> slots;
  std::vector<int> experts;
};

[[nodiscard]] inline Blocks align(const std::vector<std::vector<int>>& lists, int block_rows) {
  Blocks blocks;
  for (int expert = 0; expert < std::ssize(lists); ++expert) {
    blocks.slots.insert(blocks.slots.end(), lists[expert].begin(), lists[expert].end());
    while (blocks.slots.size() % block_rows != 0) blocks.slots.push_back(-1);
    blocks.experts.resize(blocks.slots.size() / block_rows, expert);
  }
  return blocks;
}

[[nodiscard]] inline Vector activate_row(const Spec& spec, const Vector& row) {
  const int step = spec.interleaved ? 2 : 1;
  const int up = spec.interleaved ? 1 : codegen::is_gated(spec) ? spec.intermediate : 0;
  Vector result(spec.intermediate);
  for (int i = 0; i < spec.intermediate; ++i) result[i] = activate(spec, row[step * i], row[step * i + up]);
  return result;
}

struct WeightedRow {
  double weight;
  Vector row;
};

/// `slots` are those of one token that are not dropped.
[[nodiscard]] inline Vector sum_rows(const std::vector<WeightedRow>& slots, double scale, Vector residual) {
  for (const auto& [weight, row] : slots) {
    for (std::size_t i = 0; i < residual.size(); ++i) residual[i] += scale * weight * row[i];
  }
  return residual;
}

}  // namespace moejit::reference
