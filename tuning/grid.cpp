#include "tuning/grid.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <utility>

#include "codegen/shape.hpp"

namespace moejit::tuning {
namespace {

using codegen::Config;
using codegen::Family;
using codegen::Tile;
using ConfigList = std::vector<Config>;

constexpr int token_step = 16;
constexpr int most_tile_tokens = 256;
constexpr int most_stages = 16;

ConfigList legal_only(const Grid& grid, ConfigList configs) {
  std::erase_if(configs, [&](const Config& config) { return !grid.admits(config); });
  return configs;
}

Config with_tile(Config config, const Tile& tile) {
  config.up = config.down = tile;
  return config;
}

/// A GEMM alone has no use for a second tile.
void add_each_tile_replaced(ConfigList& configs, const Spec& spec, const Config& config,
                            const std::function<std::vector<Tile>(const Tile&)>& replacements) {
  for (const Tile& tile : replacements(config.up)) {
    Config& changed = configs.emplace_back(with_tile(config, tile));
    if (!spec.gemm_only) changed.down = config.down;
  }
  if (spec.gemm_only) return;
  for (const Tile& tile : replacements(config.down)) configs.emplace_back(config).down = tile;
}

constexpr std::array tile_sizes{&Tile::stages, &Tile::warps, &Tile::depth, &Tile::rows};

/// For each of `tile_sizes` from `first_size` on, adds the tile a step below and the one a step above.
void add_steps(std::vector<Tile>& tiles, Tile tile, std::size_t first_size) {
  for (const auto size : std::span(tile_sizes).subspan(first_size)) {
    const bool by_one = size == &Tile::stages;
    tiles.emplace_back(tile).*size = by_one ? tile.*size - 1 : tile.*size / 2;
    tiles.emplace_back(tile).*size = by_one ? tile.*size + 1 : tile.*size * 2;
  }
}

/// Those that differ in one size, and then in two.
std::vector<Tile> tiles_near(const Tile& tile) {
  std::vector<Tile> tiles;
  add_steps(tiles, tile, 0);
  for (std::size_t i = 0; i < 2 * tile_sizes.size(); ++i) add_steps(tiles, tiles[i], i / 2 + 1);
  return tiles;
}

std::vector<Tile> all_tiles(Family family) {
  std::vector<Tile> tiles;
  for (const int rows : {16, 32, 64, 128, 256}) {
    for (const int depth : {64, 128, 256}) {
      for (const int warps : {2, 4, 8, 16}) {
        if (family == Family::few ? warps == 2 : rows < 64) continue;
        for (int stages = 1; stages <= 4; ++stages) tiles.push_back({rows, depth, stages, warps});
      }
    }
  }
  return tiles;
}

/// For one size of the persistent kernel: the most stages that fit, alone on an SM and beside a second block.
void add_deepest(ConfigList& configs, const Grid& grid, Config config, int rows) {
  int blocks = 0;
  for (int stages = most_stages; stages > 1; --stages) {
    config = with_tile(config, {rows, config.up.depth, stages, rows / 32});
    if (!grid.admits(config)) continue;
    const int resident = codegen::resident_wgmma_blocks(grid.spec, grid.target, config);
    if (std::exchange(blocks, resident) != resident) configs.push_back(config);
  }
}

Config with_stages(const Config& config, int stages) {
  Tile tile = config.up;
  tile.stages = stages;
  return with_tile(config, tile);
}

ConfigList wgmma_neighbours(const Grid& grid, const Config& config) {
  ConfigList configs;
  for (const int rows : {config.up.rows, config.up.rows / 2, config.up.rows * 2}) {
    for (const int steps : {0, -1, 1, -2, 2, -4, 4}) {
      Config moved = config;
      moved.tokens += steps * token_step;
      add_deepest(configs, grid, moved, rows);
    }
    for (const int depth : {config.up.depth / 2, config.up.depth * 2}) {
      add_deepest(configs, grid, with_tile(config, {.depth = depth}), rows);
    }
  }
  for (const int more : {-1, 1, -2}) configs.push_back(with_stages(config, config.up.stages + more));
  configs.emplace_back(config).copies_input = !config.copies_input;
  configs.emplace_back(config).paired = !config.paired;
  configs.emplace_back(config).compact = !config.compact;
  return configs;
}

void add_all_wgmma(ConfigList& configs, const Grid& grid, int tokens) {
  ConfigList deepest;
  for (const int rows : {128, 256}) {
    for (const int depth : {64, 128, 256}) {
      for (const bool copies : {false, true}) {
        add_deepest(deepest, grid, {Family::wgmma, tokens, {.depth = depth}, {}, copies}, rows);
        // A pair gains where an expert has two tiles, and no expert has more rows than the call has tokens.
        if (2 * tokens <= grid.tokens && tokens >= 64)
          add_deepest(deepest, grid, {Family::wgmma, tokens, {.depth = depth}, {}, copies, true}, rows);
      }
    }
  }
  for (const Config& config : deepest) {
    configs.insert(configs.end(), {config, with_stages(config, config.up.stages * 3 / 4)});
    configs.emplace_back(config).compact = true;
  }
}

}  // namespace

ConfigList Grid::neighbours(const Config& config) const {
  if (config.family == Family::wgmma) return legal_only(*this, wgmma_neighbours(*this, config));
  ConfigList configs;
  if (config.family == Family::stream) {
    for (const int steps : {-1, 1, -2, 2}) configs.emplace_back(config).tokens += steps * token_step;
  }
  add_each_tile_replaced(configs, spec, config, tiles_near);
  configs.emplace_back(config).paired = !config.paired;
  return legal_only(*this, configs);
}

ConfigList Grid::all_with_equal_tiles() const {
  ConfigList configs;
  for (const Tile& tile : all_tiles(Family::few)) configs.push_back({Family::few, tokens, tile, tile});
  for (int size = token_step; size <= most_tile_tokens; size += token_step) {
    add_all_wgmma(configs, *this, size);
    if (size > std::max(tokens, token_step)) continue;  // No expert has more rows than the call has tokens
    for (const Tile& tile : all_tiles(Family::stream)) configs.push_back({Family::stream, size, tile, tile});
  }
  return legal_only(*this, configs);
}

ConfigList Grid::all_with_one_tile_of(const Config& config) const {
  ConfigList configs;
  add_each_tile_replaced(configs, spec, config, [&](const Tile&) { return all_tiles(config.family); });
  return legal_only(*this, configs);
}

bool Grid::admits(const Config& config) const { return !codegen::why_illegal(spec, target, config, tokens); }

std::optional<Config> Grid::fitted(Config config) const {
  if (config.family == Family::few) config.tokens = tokens;
  return admits(config) ? std::optional(config) : std::nullopt;
}

}  // namespace moejit::tuning
