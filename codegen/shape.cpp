#include "codegen/shape.hpp"

#include <algorithm>

#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

// The byte counts mirror the kernels' `Shared` structs, which assert that they fit.
constexpr int staging_bytes = 1024;
constexpr int sorted_row_bytes = 8;
constexpr int most_jobs = 4;
/// The groups whose terms the wgmma kernel fetches at once from each of wna16's rows. Eight would cost it a stage.
constexpr int term_window = 4;

int aligned(int bytes, int unit = 16) { return ceil_div(bytes, unit) * unit; }

/// `window` is the fewest groups whose terms a wna16 tile holds, where it shares them with the next tiles.
int tile_bytes(const Spec& spec, const Tile& tile, int window = 0) {
  if (spec.weight_layout == WeightLayout::own) return static_cast<int>(weight_bytes(spec, {1, tile.rows, tile.depth}));
  const device::Packing packing = packing_of(spec);
  const int code_bytes = tile.rows * tile.depth * packing.code_bits() / 8;
  const int all_groups = packing.group_depth() > 0 ? spec.hidden / packing.group_depth() : 1;
  const int groups = all_groups > 1 ? ceil_div(tile.depth, packing.group_depth()) : 1;
  const int zero_bytes = spec.zero_points ? tile.rows * packing.code_bits() / 8 : 0;
  if (spec.weight_layout == WeightLayout::marlin) {
    constexpr int unused_zeros_bytes = 16;
    constexpr int origin_bytes = 48;
    return code_bytes + groups * (packing.scale_bytes() * tile.rows + zero_bytes + unused_zeros_bytes) + origin_bytes;
  }
  const auto run_bytes = [&](int per_word) {
    return 4 * device::words_of_run(all_groups > 1 ? std::max(window, groups) : 1, all_groups, per_word);
  };
  const int place_bytes = window > 0 ? 0 : 4;
  return aligned(code_bytes + tile.rows * run_bytes(2) + zero_bytes * run_bytes(4) + place_bytes);
}

/// Of the mma.sync kernels. `row_scales` says whether a stage holds the scales that cover whole rows.
int stage_bytes(const Spec& spec, const Tile& tile, int tokens, bool row_scales) {
  int scales = row_scales && scale_count(spec, {1, 1, 1}) > 0 ? 1 : 0;
  if (spec.weights == WeightFormat::fp8_block) scales = ceil_div(tile.depth, device::scale_block);
  return tile_bytes(spec, tile) + 4 * scales * tile.rows + 2 * tokens * tile.depth;
}

/// Registers that a thread needs beyond its sums, for addresses and fragments.
int working_registers(const Spec& spec) { return spec.weights == WeightFormat::native ? 96 : 112; }

int resident_blocks(const Target& target, int threads, int shared_bytes, int registers) {
  const int by_memory = (target.shared_bytes() + reserved_shared_bytes) / (shared_bytes + reserved_shared_bytes);
  return std::clamp(std::min(by_memory, 65536 / (threads * registers)), 1, 1536 / threads);
}

Shape gemm_shape(const Tile& tile, int tokens, int threads, int shared_bytes) {
  return {.threads = threads,
          .shared_bytes = aligned(shared_bytes),
          .constants = {{"tokens", tokens}, {"rows", tile.rows}, {"depth", tile.depth}, {"stages", tile.stages}}};
}

/// A router's warp holds every expert's logit, key and bias.
int router_registers(const Spec& spec) { return 40 + (spec.gemm_only ? 1 : 3) * ceil_div(spec.experts, 32); }

Shape few_shape(bool up, const Spec& spec, const Target& target, const Config& config) {
  Tile tile = up ? config.up : config.down;
  const int slots = config.tokens * slots_per_token(spec);
  const int experts = up ? 1 : slots;
  const int sharers = up ? 1 : blocks_per_ticket(config);
  const int mail_bytes = sharers == 2 ? 12 + 4 * config.tokens * tile.rows : 4;
  const int pieces = experts * ceil_div(up ? spec.hidden : spec.intermediate, tile.depth);
  tile.stages = std::min(tile.stages, ceil_div(pieces, sharers * tile.warps));
  const int warp_bytes = std::max(tile.stages * stage_bytes(spec, tile, config.tokens, !up), 8 * (tile.rows + 4) * 4);
  Shape shape = gemm_shape(
      tile, config.tokens, 32 * tile.warps,
      tile.warps * warp_bytes + experts * (config.tokens * sorted_row_bytes + 4) + 8 * slots + 4 + mail_bytes);
  shape.paired = sharers == 2;
  shape.constants.emplace_back("sharers", sharers);
  // A block of the other kernel has to fit beside these.
  const int registers = std::max(router_registers(spec), 64 + tile.rows + (!up && spec.down_bias ? 2 * spec.top_k : 0));
  shape.resident_blocks = std::max(resident_blocks(target, shape.threads, shape.shared_bytes, registers),
                                   std::min(2, 65536 / (shape.threads * registers)));
  return shape;
}

Shape stream_shape(bool up, const Spec& spec, const Target& target, const Config& config) {
  Tile tile = up ? config.up : config.down;
  tile.stages = std::min(tile.stages, ceil_div(up ? spec.hidden : spec.intermediate, tile.depth));
  const int ring_bytes =
      std::max(tile.stages * stage_bytes(spec, tile, config.tokens, false), tile.warps * staging_bytes);
  Shape shape = gemm_shape(tile, config.tokens, 32 * tile.warps, ring_bytes + config.tokens * sorted_row_bytes);
  const int sums = (spec.weights == WeightFormat::fp8_block ? 2 : 1) * tile.rows * config.tokens / shape.threads;
  shape.resident_blocks = resident_blocks(target, shape.threads, shape.shared_bytes, sums + working_registers(spec));
  shape.constants.emplace_back("token_warps", token_warps(config));
  shape.constants.emplace_back("copies_input", up && copies_input(spec, config));
  return shape;
}

/// Lines of 128 bytes that a token has in a stage.
int wgmma_slices(const Spec& spec, const Config& config) { return config.up.depth / (is_bytewise(spec) ? 128 : 64); }

int wgmma_bytes(const Spec& spec, const Config& config, int jobs) {
  const Tile& tile = config.up;
  const int scale_bytes = is_bytewise(spec) ? 4 * (aligned(config.tokens, 64) + tile.rows / 64) : 0;
  const int ring_bytes = tile.stages * aligned(tile_bytes(spec, tile, term_window) +
                                                   128 * wgmma_slices(spec, config) * config.tokens + scale_bytes,
                                               1024);
  const int bytes = ring_bytes + tile.warps * staging_bytes + 24 * tile.stages + (is_bytewise(spec) ? 640 : 64) +
                    jobs * (48 + config.tokens * sorted_row_bytes);
  // Padded stages align the whole struct to 1 KB.
  return spec.weights == WeightFormat::native ? bytes : aligned(bytes, 1024);
}

Shape wgmma_shape(const Spec& spec, const Target& target, const Config& config) {
  int jobs = most_jobs;
  while (jobs > 2 && wgmma_bytes(spec, config, jobs) > target.shared_bytes()) --jobs;
  Shape shape = gemm_shape(config.up, config.tokens, 128 + 32 * config.up.warps, wgmma_bytes(spec, config, jobs));
  shape.resident_blocks = resident_wgmma_blocks(spec, target, config);
  shape.paired = config.paired;
  shape.constants.insert(shape.constants.end(), {{"jobs", jobs},
                                                 {"blocks_per_ticket", blocks_per_ticket(config)},
                                                 {"slices", wgmma_slices(spec, config)},
                                                 {"term_window", term_window},
                                                 {"permutes_k", permutes_input(spec, config)},
                                                 {"compact", config.compact},
                                                 {"box_rows", token_box_rows(config)},
                                                 {"resident_blocks", shape.resident_blocks},
                                                 {"copies_input", copies_input(spec, config)}});
  return shape;
}

Shape sort_shape(const Spec& spec, bool mixes) {
  const int registers = router_registers(spec);
  return {.threads = registers <= 64    ? 1024
                     : registers <= 128 ? 512
                                        : 256,
          .shared_bytes = 20 * (local_experts(spec) + shared_slices(spec)) + 8,
          .constants = {{"mixes", mixes}}};
}

/// The compiler loads all of a token's slots at once, and spills those that it has no registers for.
Shape sum_shape(const Spec& spec, const Target& target) {
  constexpr int threads = 128;
  const int registers = std::max(80, 20 + 5 * slots_per_token(spec));
  return {.threads = threads, .resident_blocks = resident_blocks(target, threads, 0, registers), .constants = {}};
}

}  // namespace

int resident_wgmma_blocks(const Spec& spec, const Target& target, const Config& config) {
  if (!is_packed(spec) || config.up.warps != 8 || config.tokens > 32) return 1;
  if (slots_per_token(spec) > 12) return 1;  // Their sum needs more registers than that leaves
  return resident_blocks(target, 384, wgmma_bytes(spec, config, most_jobs), 80);
}

int tile_unit(const Spec& spec, const Config& config) {
  return quantizes_activations(spec, config) && config.tokens >= 64 ? 64 : 16;
}

bool can_permute_input(const Spec& spec) {
  // Another order of K gives the sums other bits.
  return spec.weight_layout == WeightLayout::wna16 && packing_of(spec).code_bits() == 4 &&
         spec.layout == Layout::tokens && !spec.act_order && !spec.batch_invariant;
}

bool permutes_input(const Spec& spec, const Config& config) { return config.copies_input && can_permute_input(spec); }

bool copies_input(const Spec& spec, const Config& config) {
  if (config.copies_input) return !can_permute_input(spec);
  if (quantizes_activations(spec, config)) return !spec.quantized_input && spec.layout != Layout::tokens;
  return spec.act_order || spec.quantized_input;
}

bool copies_by_tiles(const Spec& spec, const Config& config) {
  return copies_input(spec, config) && (spec.layout != Layout::tokens || spec.gemm_only);
}

std::vector<Step> steps_of(const Spec& spec, const Config& config, int tokens) {
  if (config.family == Family::few)
    return spec.gemm_only ? std::vector{Step::few_up} : std::vector{Step::few_up, Step::few_down};
  const bool routes = spec.layout == Layout::tokens;
  std::vector<Step> steps{Step::route_and_sort};
  const bool two_launches = spec.gemm_only ? tokens * spec.top_k > 4096 : tokens > 32;
  if (routes && two_launches) steps = {Step::route, Step::sort};
  if (copies_input(spec, config) || permutes_input(spec, config) ||
      (quantizes_activations(spec, config) && !spec.quantized_input)) {
    steps.push_back(Step::copy_input);
  }
  if (config.family == Family::wgmma) {
    steps.push_back(Step::wgmma);
  } else {
    steps.push_back(Step::stream_up);
    if (!spec.gemm_only) steps.push_back(Step::stream_down);
    if (routes && !spec.gemm_only) steps.push_back(Step::sum);
  }
  return steps;
}

Shape shape_of(Step step, const Spec& spec, const Target& target, const Config& config) {
  switch (step) {
    case Step::few_up:
    case Step::few_down: return few_shape(step == Step::few_up, spec, target, config);
    case Step::stream_up:
    case Step::stream_down: return stream_shape(step == Step::stream_up, spec, target, config);
    case Step::wgmma: return wgmma_shape(spec, target, config);
    case Step::copy_input:
      return {.threads = 128,
              .resident_blocks = 6,
              .constants = {{"run_columns", copy_run_columns},
                            {"blocks_per_tile", copy_blocks_per_tile},
                            {"goes_by_tiles", copies_by_tiles(spec, config)},
                            {"sorts", copies_input(spec, config)},
                            {"permutes_k", permutes_input(spec, config)},
                            {"quantizes", quantizes_activations(spec, config)}}};
    case Step::sum: return sum_shape(spec, target);
    default: return sort_shape(spec, step != Step::route_and_sort || config.paired);
  }
}

}  // namespace moejit::codegen
