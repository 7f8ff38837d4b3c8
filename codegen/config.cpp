#include "codegen/config.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>

#include "codegen/shape.hpp"
#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

using Reason = std::optional<std::string>;

bool is_power_of_two_in(int value, int least, int most) {
  return value >= least && value <= most && std::has_single_bit(static_cast<unsigned>(value));
}

bool is_multiple_in(int value, int unit, int most) { return value >= unit && value <= most && value % unit == 0; }

Reason why_not_few(const Spec& spec, const Config& config, int tokens) {
  if (spec.layout != Layout::tokens) return "the few-token kernels need the tokens layout";
  if (copies_input(spec, config)) return "the few-token kernels read the input as it is";
  if (is_packed(spec) && is_gated(spec) && config.up.rows < 32) return "packed gate and up rows come 16 at a time";
  if (spec.router == Router::sigmoid_on_input && spec.top_k > 1) {
    return "the few-token kernels merge a token's repeated experts, which weights on the input forbid";
  }
  if (!is_power_of_two_in(config.tokens, tokens, 8)) return "tokens must be 1, 2, 4 or 8, and cover the range";
  if (config.tokens * slots_per_token(spec) > 128) return "the few-token kernels take at most 128 slots";
  if (config.up.rows == 48 || (config.down.rows == 48 && spec.transposed))
    return "only a down tile may have 48 rows, and not of transposed weights";
  for (const Tile& tile : {config.up, config.down}) {
    if (!is_multiple_in(tile.rows, 16, 64) || !is_power_of_two_in(tile.depth, 32, 256) ||
        !is_power_of_two_in(tile.warps, 2, spec.experts > 512 ? 8 : 16) || !is_multiple_in(tile.stages, 1, 16)) {
      return "rows must be 16-64 by 16, depth 32-256 and warps 2-16 in powers of two, with 1-16 stages";
    }
    if (spec.gemm_only && config.tokens * spec.top_k > 32 * tile.warps) return "each slot needs a thread to list it";
    if (config.tokens > tile.warps) return "each token needs a warp to route it";
    if (config.tokens * tile.rows / 2 > 32 * tile.warps) return "each pair of outputs needs a thread";
  }
  return {};
}

Reason why_not_stream(const Spec& spec, const Config& config) {
  if (!is_multiple_in(config.tokens, 16 * token_warps(config), 128)) return "tokens must be 16, 32, 48, 64, 96 or 128";
  for (const Tile& tile : {config.up, config.down}) {
    if (!is_power_of_two_in(tile.rows, 32, 256) || !is_power_of_two_in(tile.depth, 32, 256) ||
        !is_power_of_two_in(tile.warps, 1, 8) || tile.stages < 2 || tile.stages > 16) {
      return "rows and depth must be 32-256 and warps 1-8, all powers of two, with 2-16 stages";
    }
    const int rows = tile.rows * token_warps(config);
    if (tile.warps < token_warps(config) || (rows != 32 * tile.warps && rows != 64 * tile.warps)) {
      return "each warp must have 32 or 64 rows";
    }
    if (spec.weights != WeightFormat::native && tile.rows * config.tokens > 64 * 32 * tile.warps) {
      return "decoding leaves a thread registers for at most 64 sums";
    }
    if (config.tokens * tile.depth / 8 > 16 * 32 * tile.warps) return "a thread can gather at most 16 rows";
  }
  return {};
}

/// Rounding to 8 bits costs about 0.045 of an output, and by chance over 0.05 where the range's smallest call has few
/// activations. A batch-invariant layer must treat those calls like the others, and a GEMM alone rounds only once.
bool averages_out_rounding(const Spec& spec, int tokens) {
  return spec.batch_invariant || spec.gemm_only ||
         std::int64_t{tokens / 2 + 1} * spec.top_k * spec.intermediate >= 8192;
}

/// Registers bound it: beside the sums, 8-bit weights need a block's product, packed ones their fragments, and a gather
/// its addresses.
int most_wgmma_tokens(const Spec& spec, const Config& config) {
  if (is_bytewise(spec)) return 128;
  if (!is_packed(spec)) return 176;
  return spec.layout != Layout::tokens || copies_input(spec, config) ? 160 : 144;
}

Reason why_not_wgmma(const Spec& spec, const Target& target, const Config& config, int tokens) {
  const Tile& tile = config.up;
  if (!target.has_wgmma()) return fmt::format("{} has no wgmma", target.arch());
  if (spec.weight_only) return "weight_only is set, and wgmma would quantise the activations";
  if (spec.indexed_groups) return "wgmma has no registers to spare for indexed_groups";
  if (is_bytewise(spec) && !averages_out_rounding(spec, tokens))
    return "so few activations would not average out their rounding to 8 bits";
  if (config.down != tile) return "one kernel runs both GEMMs, so their tiles must be equal";
  const int most_tokens = most_wgmma_tokens(spec, config);
  if (!is_multiple_in(config.tokens, 16, most_tokens))
    return fmt::format("tokens must be a multiple of 16 up to {}", most_tokens);
  if (is_bytewise(spec) && config.tokens > 64 && config.tokens < 128) return "8-bit tokens are multiplied 64 at a time";
  if (!is_multiple_in(tile.rows, 128, 256) || tile.warps != tile.rows / 32 || tile.stages < 2 || tile.stages > 16) {
    return "rows must be 128 or 256, with a warp for each 32 and 2-16 stages";
  }
  const int slice = is_bytewise(spec) ? 128 : 64;
  if (!is_power_of_two_in(tile.depth, slice, is_packed(spec) ? 4 * slice : slice)) {
    return "the depth must be 128 bytes of tokens, or with packed weights up to four times that";
  }
  if (spec.weight_layout == WeightLayout::wna16 && tile.depth * packing_of(spec).code_bits() > 8 * 128) {
    return "TMA swizzles at most 128 bytes of a row";
  }
  if (is_bytewise(spec) && is_gated(spec) && !spec.gemm_only && tile.rows < 256)
    return "a tile must make all 128 columns of a scale";
  return {};
}

Reason why_not_paired(const Spec& spec, const Target& target, const Config& config) {
  if (!target.has_wgmma()) return "blocks pair up only on Hopper";
  if (config.family == Family::few ? spec.gemm_only : config.family != Family::wgmma || is_packed(spec))
    return "only few-token down blocks pair up, and wgmma's where the weights are not packed";
  return {};
}

Reason why_not_compact(const Spec& spec, const Config& config) {
  if (config.family != Family::wgmma || spec.layout != Layout::tokens || spec.gemm_only)
    return "only the wgmma kernel's own sum reads compact slot outputs";
  // Eight columns share an exponent, so their weights should share a scale.
  if (spec.weights != WeightFormat::fp8_block && spec.weights != WeightFormat::fp8_tensor)
    return "compact slot outputs are as exact as the products only with fp8_block and fp8_tensor weights";
  if (spec.batch_invariant) return "batch_invariant needs slot outputs to be rounded alike in every config";
  if (spec.hidden % 512 != 0) return "compact slot outputs fill whole lines of L2 only by 512 columns";
  return {};
}

}  // namespace

std::string to_string(const Config& config) {
  const auto tile = [](const Tile& t) { return fmt::format("{}x{}s{}w{}", t.rows, t.depth, t.stages, t.warps); };
  std::string text =
      fmt::format("{}:t{}:{}:{}", name_of(config.family), config.tokens, tile(config.up), tile(config.down));
  if (config.copies_input) text += ":copy";
  if (config.paired) text += ":pair";
  if (config.compact) text += ":compact";
  return text;
}

std::optional<Config> parse_config(std::string_view text) {
  const std::string_view family = text.substr(0, text.find(':'));
  Config config{.family = static_cast<Family>(std::ranges::find(names<Family>, family) - names<Family>.begin()),
                .up = {},
                .down = {}};
  Tile& up = config.up;
  Tile& down = config.down;
  // NOLINTNEXTLINE(cert-err34-c): the widths bound the numbers, and writing the config again checks the rest.
  const int fields = std::sscanf(std::string(text.substr(family.size())).c_str(),
                                 ":t%6d:%6dx%6ds%6dw%6d:%6dx%6ds%6dw%6d", &config.tokens, &up.rows, &up.depth,
                                 &up.stages, &up.warps, &down.rows, &down.depth, &down.stages, &down.warps);
  config.copies_input = text.find(":copy") != std::string_view::npos;
  config.paired = text.find(":pair") != std::string_view::npos;
  config.compact = text.ends_with(":compact");
  if (fields < 9 || !is_known(config.family) || to_string(config) != text) return {};
  return config;
}

Reason why_illegal(const Spec& spec, const Target& target, const Config& config, int tokens) {
  // Within one of these families every tile adds up K in the same order, so all its configs give the same bits.
  const Family invariant_family =
      target.has_wgmma() && !spec.weight_only && !spec.indexed_groups ? Family::wgmma : Family::stream;
  if (spec.batch_invariant && config.family != invariant_family) {
    return fmt::format("batch_invariant allows only the {} kernels", name_of(invariant_family));
  }
  if (spec.batch_invariant && spec.weights == WeightFormat::fp8_block &&
      std::min(config.up.depth, config.down.depth) < 128) {
    return "batch_invariant needs each scale's 128 of K in one stage";
  }
  if (config.copies_input &&
      (config.family != Family::wgmma || spec.layout != Layout::tokens ||
       (spec.gemm_only && !can_permute_input(spec)) || copies_input(spec, {config.family, 0, {}, {}}))) {
    return "copying the input is a choice only where wgmma would gather it, in a layer or for wna16's 4-bit weights";
  }
  if (Reason reason = config.compact ? why_not_compact(spec, config) : Reason{}) return reason;
  if (spec.gemm_only && config.down != config.up) return "a GEMM alone has one tile, so the two must be equal";
  if (spec.weight_layout == WeightLayout::marlin && config.up.rows < 64) return "Marlin's columns come 64 at a time";
  if (spec.weights != WeightFormat::native && std::min(config.up.depth, config.down.depth) < 64) {
    return "quantised weights need a depth of at least 64";
  }
  if (Reason reason = config.family == Family::few      ? why_not_few(spec, config, tokens)
                      : config.family == Family::stream ? why_not_stream(spec, config)
                                                        : why_not_wgmma(spec, target, config, tokens)) {
    return reason;
  }
  if (Reason reason = config.paired ? why_not_paired(spec, target, config) : Reason{}) return reason;
  for (const Step step : steps_of(spec, config, tokens)) {
    if (const int bytes = shape_of(step, spec, target, config).shared_bytes; bytes > target.shared_bytes()) {
      return fmt::format("it needs {} bytes of shared memory, and {} has {}", bytes, target.arch(),
                         target.shared_bytes());
    }
  }
  return {};
}

}  // namespace moejit::codegen
