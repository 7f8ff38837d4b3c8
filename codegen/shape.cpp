#include "codegen/shape.hpp"

#include <algorithm>

#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

// The byte counts mirror the kernels' `Shared` structs, which assert that they fit.
constexpr int staging_bytes = 1024;
constexpr int sorted_row_bytes = 8;

int stage_bytes(const Tile& tile, int tokens) { return (tile.rows + tokens) * tile.depth * 2; }

int aligned(int bytes) { return ceil_div(bytes, 16) * 16; }

int resident_blocks(const Target& target, int threads, int shared_bytes, int registers) {
  constexpr int reserved_bytes = 1024;
  const int by_memory = (target.shared_bytes() + reserved_bytes) / (shared_bytes + reserved_bytes);
  return std::clamp(std::min(by_memory, 65536 / (threads * registers)), 1, 1536 / threads);
}

Shape gemm_shape(const Tile& tile, int tokens, int threads, int shared_bytes) {
  return {.threads = threads,
          .shared_bytes = aligned(shared_bytes),
          .constants = {{"tokens", tokens}, {"rows", tile.rows}, {"depth", tile.depth}, {"stages", tile.stages}}};
}

/// A router's warp holds every expert's logit, key and bias.
int router_registers(const Spec& spec) { return 40 + 3 * ceil_div(spec.experts, 32); }

Shape few_shape(bool up, const Spec& spec, const Target& target, const Config& config) {
  Tile tile = up ? config.up : config.down;
  const int slots = config.tokens * slots_per_token(spec);
  const int experts = up ? 1 : slots;
  const int pieces = experts * ceil_div(up ? spec.hidden : spec.intermediate, tile.depth);
  tile.stages = std::min(tile.stages, ceil_div(pieces, tile.warps));
  const int warp_bytes =
      std::max(tile.stages * stage_bytes(tile, config.tokens), std::max(config.tokens, 8) * (tile.rows + 4) * 4);
  Shape shape = gemm_shape(tile, config.tokens, 32 * tile.warps,
                           tile.warps * warp_bytes + experts * (config.tokens * sorted_row_bytes + 4) + 8 * slots + 4);
  // A block of the other kernel has to fit beside these.
  const int registers = std::max(router_registers(spec), 64 + tile.rows);
  shape.resident_blocks = std::max(resident_blocks(target, shape.threads, shape.shared_bytes, registers),
                                   std::min(2, 65536 / (shape.threads * registers)));
  return shape;
}

Shape stream_shape(bool up, const Spec& spec, const Target& target, const Config& config) {
  Tile tile = up ? config.up : config.down;
  tile.stages = std::min(tile.stages, ceil_div(up ? spec.hidden : spec.intermediate, tile.depth));
  const int ring_bytes = std::max(tile.stages * stage_bytes(tile, config.tokens), tile.warps * staging_bytes);
  Shape shape = gemm_shape(tile, config.tokens, 32 * tile.warps, ring_bytes + config.tokens * sorted_row_bytes);
  const int sums = tile.rows * config.tokens / shape.threads;
  shape.resident_blocks = resident_blocks(target, shape.threads, shape.shared_bytes, sums + 96);
  shape.constants.emplace_back("token_warps", token_warps(config));
  return shape;
}

Shape wgmma_shape(const Target& target, const Config& config) {
  const Tile& tile = config.up;
  const int fixed_bytes = tile.stages * (stage_bytes(tile, config.tokens) + 16) + tile.warps * staging_bytes + 32;
  const int job_bytes = 48 + config.tokens * sorted_row_bytes;
  const int jobs = std::clamp((target.shared_bytes() - fixed_bytes) / job_bytes, 2, 4);
  Shape shape = gemm_shape(tile, config.tokens, 128 + 32 * tile.warps, fixed_bytes + jobs * job_bytes);
  shape.constants.insert(shape.constants.end(), {{"jobs", jobs}, {"copies_input", config.copies_input}});
  return shape;
}

Shape sort_shape(Step step, const Spec& spec, const Config& config) {
  const int registers = router_registers(spec);
  Shape shape{.threads = registers <= 64    ? 1024
                         : registers <= 128 ? 512
                                            : 256,
              .shared_bytes = 16 * (local_experts(spec) + shared_slices(spec)),
              .constants = {}};
  if (step != Step::route) shape.constants = {{"tile_rows", config.tokens}, {"copies_input", config.copies_input}};
  return shape;
}

}  // namespace

std::vector<Step> steps_of(const Spec& spec, Family family, int tokens) {
  if (family == Family::few) return {Step::few_up, Step::few_down};
  const bool routes = spec.layout == Layout::tokens;
  std::vector<Step> steps{Step::route_and_sort};
  if (routes && tokens > one_block_tokens) steps = {Step::route, Step::sort};
  if (family == Family::wgmma) {
    steps.push_back(Step::wgmma);
  } else {
    steps.insert(steps.end(), {Step::stream_up, Step::stream_down});
  }
  if (routes) steps.push_back(Step::sum);
  return steps;
}

Shape shape_of(Step step, const Spec& spec, const Target& target, const Config& config) {
  switch (step) {
    case Step::few_up:
    case Step::few_down: return few_shape(step == Step::few_up, spec, target, config);
    case Step::stream_up:
    case Step::stream_down: return stream_shape(step == Step::stream_up, spec, target, config);
    case Step::wgmma: return wgmma_shape(target, config);
    case Step::sum: return {.threads = 128, .resident_blocks = 6, .constants = {}};
    default: return sort_shape(step, spec, config);
  }
}

}  // namespace moejit::codegen
