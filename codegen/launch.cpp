#include "codegen/launch.hpp"

#include <algorithm>

#include "codegen/shape.hpp"
#include "codegen/spec.hpp"
#include "codegen/tensor_maps.hpp"

namespace moejit::codegen {
namespace {

using std::int64_t;

int64_t slot_count(const Spec& spec, int tokens) { return int64_t{tokens} * slots_per_token(spec); }

int expert_count(const Spec& spec) { return local_experts(spec) + shared_slices(spec); }

/// Every sorting block reads every routing block's counts, so their number is bounded.
int routing_blocks(const Spec& spec, int tokens) {
  return std::min(spec.gemm_only ? ceil_div(tokens * spec.top_k, 64) : ceil_div(tokens, 8), 128);
}

/// Each expert's first row starts a tile; after that it takes a full tile to start another.
int64_t most_row_tiles(const Spec& spec, int tokens, int most_rows) {
  const int64_t slots = slot_count(spec, tokens);
  const int64_t started = std::min<int64_t>(expert_count(spec), slots);
  return started + (slots - started) / most_rows;
}

int weight_tiles(const Spec& spec, bool up, const Config& config) {
  return up ? ceil_div(spec.intermediate * (is_gated(spec) ? 2 : 1), config.up.rows)
            : ceil_div(spec.hidden, config.down.rows);
}

/// Returns the address after the last array.
std::uintptr_t divide_workspace(const Spec& spec, int tokens, std::uintptr_t address, device::Scratch& scratch) {
  const auto take = [&]<class T>(T*& array, int64_t count) {
    constexpr std::uintptr_t cache_line = 128;
    address = ceil_div(address, cache_line) * cache_line;
    array = reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
    address += sizeof(T) * static_cast<std::size_t>(count);
  };
  const int64_t slots = slot_count(spec, tokens);
  take(scratch.queue, 1);
  take(scratch.tiles, 2 * most_row_tiles(spec, tokens, 32));
  const int64_t activations = spec.gemm_only ? 0 : slots * spec.intermediate;
  take(scratch.activations, activations);
  if (spec.layout == Layout::tokens) {
    take(scratch.rows, slots);
    take(scratch.block_counts, int64_t{routing_blocks(spec, tokens)} * expert_count(spec));
  }
  const bool sums = spec.layout == Layout::tokens && !spec.gemm_only;
  if (sums) {
    take(scratch.slot_experts, slots);
    take(scratch.slot_places, slots);
    take(scratch.slot_ranks, slots);
  }
  if (sums || spec.act_order || is_bytewise(spec)) take(scratch.slot_rows, slots * spec.hidden);
  if (can_permute_input(spec)) take(scratch.slot_rows, int64_t{tokens} * spec.hidden);
  if (is_bytewise(spec)) {
    take(scratch.input_bytes, spec.layout == Layout::tokens ? int64_t{tokens} * spec.hidden : 0);
    take(scratch.activation_bytes, activations);
    take(scratch.input_scales, slots * ceil_div(spec.hidden, device::scale_block));
    take(scratch.activation_scales, slots * ceil_div(spec.intermediate, device::scale_block));
  }
  return address;
}

int64_t blocks_of(const KernelSource& kernel, const Program& program, int tokens, int multiprocessors) {
  const Spec& spec = program.spec;
  const int up = weight_tiles(spec, true, program.config);
  const int down = spec.gemm_only ? 0 : weight_tiles(spec, false, program.config);
  const int together = blocks_per_ticket(program.config);
  const int64_t row_tiles = together * most_row_tiles(spec, tokens, together * program.config.tokens);
  switch (kernel.step) {
    case Step::few_up: return slot_count(spec, tokens) * up;
    case Step::few_down: return int64_t{together} * down;
    case Step::route:
    case Step::sort: return routing_blocks(spec, tokens);
    case Step::route_and_sort:
      return spec.gemm_only && spec.layout == Layout::tokens ? routing_blocks(spec, tokens) : 1;
    case Step::copy_input:
      if (copies_by_tiles(spec, program.config)) return row_tiles * copy_blocks_per_tile;
      return ceil_div<int64_t>(int64_t{tokens} * ceil_div(spec.hidden, copy_run_columns), kernel.threads / 32);
    case Step::stream_up: return row_tiles * up;
    case Step::stream_down: return row_tiles * down;
    case Step::wgmma: {
      const int resident = multiprocessors * resident_wgmma_blocks(spec, program.target, program.config);
      return std::min<int64_t>(row_tiles * (up + down), together * std::max(resident / together, 1));
    }
    case Step::sum: break;
  }
  return ceil_div<int64_t>(int64_t{tokens} * spec.hidden / 8, kernel.threads);
}

/// A dependent launch's blocks crowd onto the first SMs that have room, and the others then idle. So each block claims
/// enough shared memory to keep an SM to its share, and every SM gets one.
void spread(Launch& launch, const Program& program, int multiprocessors) {
  if (!program.target.has_dependent_launch()) return;
  const int blocks = static_cast<int>(launch.blocks);
  const int together = blocks_per_ticket(program.config);
  launch.least_shared_bytes = program.target.shared_bytes_to_limit(ceil_div(blocks, multiprocessors));
  launch.blocks = static_cast<unsigned>(std::max(blocks, multiprocessors / together * together));
}

}  // namespace

std::size_t workspace_bytes(const Spec& spec, int tokens) {
  device::Scratch scratch{};
  // This start is the one that loses most to alignment.
  return tokens == 0 ? 0 : divide_workspace(spec, tokens, workspace_alignment, scratch) - workspace_alignment;
}

Schedule schedule(const Program& program, const device::Args& args, void* workspace, int multiprocessors) {
  Schedule result;
  if (args.tokens == 0) return result;
  result.params.args = args;
  result.params.tile_rows = program.config.tokens;
  result.params.paired = program.config.paired ? 1 : 0;
  result.params.tile_unit = tile_unit(program.spec, program.config);
  divide_workspace(program.spec, args.tokens, reinterpret_cast<std::uintptr_t>(workspace), result.params.scratch);
  if (program.config.family == Family::wgmma) result.maps = tensor_maps(program, result.params);
  for (const KernelSource& kernel : program.kernels) {
    const auto blocks = static_cast<unsigned>(blocks_of(kernel, program, args.tokens, multiprocessors));
    Launch& launch = result.launches[result.launch_count] = {result.launch_count, blocks};
    if (kernel.step == Step::few_down) spread(launch, program, multiprocessors);
    ++result.launch_count;
  }
  return result;
}

}  // namespace moejit::codegen
