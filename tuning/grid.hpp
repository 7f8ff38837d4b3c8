// The configs that a search can reach beyond codegen's candidates. All that are returned are legal.
#pragma once

#include <vector>

#include "codegen/config.hpp"

namespace moejit::tuning {

/// The configs of one layer and token range.
struct Grid {
  Spec spec;
  codegen::Target target;
  int tokens = 0;

  /// A step or two from `config`: one size or a pair of them halved or doubled, a stage more or less, other tokens.
  [[nodiscard]] std::vector<codegen::Config> neighbours(const codegen::Config& config) const;
  /// Every family at every size, with the same tile for both GEMMs.
  [[nodiscard]] std::vector<codegen::Config> all_with_equal_tiles() const;
  /// Every tile in place of each of the config's two.
  [[nodiscard]] std::vector<codegen::Config> all_with_one_tile_of(const codegen::Config& config) const;
  [[nodiscard]] bool admits(const codegen::Config& config) const;
  /// Another range's config, fitted to this one.
  [[nodiscard]] std::optional<codegen::Config> fitted(codegen::Config config) const;
};

}  // namespace moejit::tuning
