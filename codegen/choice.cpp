#include "codegen/choice.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "codegen/shape.hpp"
#include "codegen/spec.hpp"

namespace moejit::codegen {
namespace {

/// An H100's. Defaults cannot ask the GPU, since they must be the same where there is none.
constexpr int usual_sms = 132;

/// Collects configs in order of preference, and drops the illegal and the repeated. The orders come from timings on an
/// H100.
class Chooser {
 public:
  Chooser(const Spec& spec, const Target& target, int tokens, std::size_t wanted)
      : spec_(spec), target_(target), tokens_(tokens), wanted_(wanted) {
    if (is_best_left_unsorted()) offer_few();
    if (leaves_wide_tiles_idle()) offer_narrow_stream();
    offer_wgmma();
    if (configs_.empty() && target.has_wgmma() && !spec.weight_only) offer_few();
    offer_stream();
    offer_few();
  }

  /// Each family's best comes early, so that a search that runs out of time has still compared them.
  std::vector<Config> take() {
    std::vector<Config> leaders;
    std::vector<Config> others;
    for (const Config& config : configs_) {
      (std::ranges::count(leaders, config.family, &Config::family) == 0 ? leaders : others).push_back(config);
    }
    leaders.insert(leaders.end(), others.begin(), others.end());
    return leaders;
  }

 private:
  /// Returns whether the config is legal.
  bool offer(const Config& config) {
    if (configs_.size() == wanted_ || std::ranges::count(configs_, config) > 0) return true;
    if (why_illegal(spec_, target_, config, tokens_)) return false;
    configs_.push_back(config);
    return true;
  }

  [[nodiscard]] double mean_rows() const {
    const int experts = spec_.layout == Layout::tokens ? spec_.experts : local_experts(spec_);
    return static_cast<double>(tokens_) * spec_.top_k / experts;
  }

  /// What few experts exceed under even routing. A second tile would read an expert's weights again.
  [[nodiscard]] double busy_rows() const { return std::min<double>(tokens_, mean_rows() + 3 * std::sqrt(mean_rows())); }

  /// A shared expert has every token. That counts once its extra passes would be a few percent of the weights.
  [[nodiscard]] double busiest_rows() const {
    return std::int64_t{shared_slices(spec_)} * tokens_ > 4 * local_experts(spec_) ? tokens_ : busy_rows();
  }

  /// Under even routing.
  [[nodiscard]] double used_experts() const {
    return local_experts(spec_) * -std::expm1(-mean_rows()) + shared_slices(spec_);
  }

  /// Where each expert in use has one tile of tokens.
  [[nodiscard]] double up_tiles(int tile_rows) const {
    return used_experts() * ceil_div(spec_.intermediate * (is_gated(spec_) ? 2 : 1), tile_rows);
  }

  /// The few-token kernels save about 5 us, and then stream more slowly where they decode, read narrow strips, or have
  /// too few down blocks to fill the GPU.
  [[nodiscard]] bool is_best_left_unsorted() const {
    if (spec_.gemm_only) return true;
    const double up_megabytes =
        1e-6 * used_experts() * static_cast<double>(weight_bytes(spec_, gate_up_matrix(spec_, spec_.intermediate)));
    if (spec_.transposed) return tokens_ == 1 && (up_megabytes < 130 || !target_.has_wgmma());
    if (tokens_ > 1 && tokens_ * slots_per_token(spec_) >= 16 && up_megabytes > 250) return false;
    return tokens_ <= (spec_.hidden < 1536 ? 2 : spec_.weights == WeightFormat::native ? 8 : 4);
  }

  /// An SM decodes little faster than its share of memory, so a wave or two of wide tiles must fill them all.
  [[nodiscard]] bool leaves_wide_tiles_idle() const {
    if (busy_rows() > 16 || !(spec_.gemm_only || is_packed(spec_))) return false;
    const double waves = up_tiles(spec_.weights == WeightFormat::native ? 128 : 256) / usual_sms;
    if (spec_.gemm_only && waves > 0.75) return is_packed(spec_) && waves > 1 && waves < 1.5;
    return waves < 2;
  }

  void offer_narrow_stream() {
    if (spec_.weight_layout == WeightLayout::wna16 && used_experts() * spec_.intermediate > 256 * usual_sms) {
      offer({Family::stream, 16, {128, 256, 3, 4}, {128, 256, 3, 4}});
    }
    const Tile tile{64, spec_.gemm_only && spec_.weights != WeightFormat::native ? 256 : 128, 4, 2};
    offer({Family::stream, 16, tile, tile});
  }

  /// Where there are too few blocks to fill the GPU twice over, each has more warps.
  void offer_few_alone(int tokens) {
    // Each block reads the list of slots, which a short K does not repay.
    const bool wna16 = spec_.weight_layout == WeightLayout::wna16;
    const bool wide = spec_.weight_layout == WeightLayout::marlin || (wna16 && spec_.hidden < 2048);
    const int rows = wide ? 64 : is_packed(spec_) || spec_.transposed ? 32 : 16;
    const int depth = is_bytewise(spec_) || wna16 ? 256 : 128;
    const auto offer_tile = [&](const Tile& tile) { offer({Family::few, tokens, tile, tile}); };
    if (wna16 && spec_.hidden <= 1024) offer_tile({32, 128, 1, 8});
    if (wide && spec_.hidden <= 1024) offer_tile({rows, 64, 2, 8});
    if (used_experts() * spec_.intermediate <= usual_sms * rows && spec_.hidden >= 32 * depth)
      offer_tile({rows, depth, 2, 16});
    for (const Tile& tile : {Tile{rows, depth, 2, 8}, {rows, 256, 2, 4}, {rows, 128, 3, 8}, {rows, 64, 2, 8}})
      offer_tile(tile);
  }

  /// Best first. Several tokens make several waves of blocks, each of which routes for itself. Smaller blocks are then
  /// better, since more of them share an SM and keep memory busy meanwhile.
  [[nodiscard]] std::vector<Tile> few_up_tiles() const {
    // These are contiguous across a tile's rows, so it needs more of them for whole DRAM bursts.
    if (spec_.transposed) return {{32, 128, 2, 8}, {64, 32, 4, 8}, {32, 64, 2, 8}};
    const auto led_by = [](std::size_t best, std::vector<Tile> tiles) {
      std::swap(tiles[0], tiles[best]);
      return tiles;
    };
    if (is_bytewise(spec_))
      return led_by(tokens_ > 1 ? 1 : 0, {{16, 256, 2, 8}, {16, 256, 2, 4}, {16, 256, 1, 4}, {16, 256, 1, 8}});
    if (is_packed(spec_)) {
      const int best = tokens_ == 1 ? 0 : spec_.hidden > 2048 ? 1 : 2;
      return led_by(best, {{32, 128, 2, 8}, {32, 256, 2, 4}, {32, 256, 1, 4}, {32, 128, 2, 4}});
    }
    // A router with a bias is slow enough to matter, and smaller blocks all start, and so route, at once.
    const int best = tokens_ > 1 || uses_selection_bias(spec_) ? 1 : 0;
    return led_by(best, {{16, 128, 2, 8}, {16, 128, 1, 8}, {16, 256, 1, 4}, {16, 128, 1, 16}});
  }

  [[nodiscard]] std::vector<Tile> few_down_tiles() const {
    std::vector<Tile> tiles{{16, 128, 3, 8}, {16, 128, 2, 16}, {16, 128, 2, 8}, {16, 64, 2, 16}};
    if (spec_.transposed) {
      tiles = {{32, 64, 3, 8}, {64, 32, 3, 8}, {32, 64, 2, 8}};
    } else if (is_bytewise(spec_)) {
      tiles = {{16, 256, 3, 8}, {16, 256, 2, 8}, {16, 256, 1, 16}, {32, 128, 2, 8}};
      if (spec_.hidden > 16 * usual_sms) std::swap(tiles[0], tiles[1]);
    } else if (is_packed(spec_)) {
      tiles = {{16, 256, 2, 16}, {16, 256, 3, 8}, {32, 128, 2, 16}, {16, 128, 2, 8}};
    }
    // Down blocks that cannot be resident from the start cannot fetch their weights early.
    if (spec_.hidden > 4608) {
      const Tile small = is_bytewise(spec_) ? Tile{16, 256, 2, 4} : Tile{32, is_packed(spec_) ? 128 : 64, 2, 8};
      tiles.insert(spec_.intermediate <= 512 ? tiles.begin() : tiles.end(), small);
    }
    return tiles;
  }

  /// Some SMs would have two down tiles of 16 rows, and most only one. Paired blocks give each one and a half.
  [[nodiscard]] bool overfills_one_wave() const {
    return spec_.hidden > 16 * usual_sms && spec_.hidden <= 24 * usual_sms;
  }

  void offer_few() {
    const int tokens = static_cast<int>(std::bit_ceil(static_cast<unsigned>(tokens_)));
    if (spec_.gemm_only) return offer_few_alone(tokens);
    const std::vector<Tile> ups = few_up_tiles();
    const std::vector<Tile> downs = few_down_tiles();
    // Only decoding makes an SM too slow for a second tile.
    if (is_packed(spec_) && overfills_one_wave()) {
      const Tile down = tokens == 1 ? Tile{16, 256, 2, 8} : Tile{48, 128, 2, 16};
      for (const Tile& up : ups)
        offer({.family = Family::few, .tokens = tokens, .up = up, .down = down, .paired = true});
    }
    // The kernels for four tokens serve two as fast, and a plan then has fewer to compile.
    if (tokens == 2 && spec_.weights == WeightFormat::native) offer({Family::few, 4, ups[0], downs[0]});
    for (const Tile& up : ups) {
      for (const Tile& down : downs) offer({Family::few, tokens, up, down});
    }
  }

  [[nodiscard]] Config wgmma_config(int tokens, int rows, int stages, bool copies = false, bool paired = false) const {
    const Tile tile{rows, is_bytewise(spec_) ? 128 : 64, stages, rows / 32};
    return {Family::wgmma, tokens, tile, tile, copies, paired};
  }

  /// A copy of the input costs a trip through memory, which only a wide and busy expert's maths can repay.
  [[nodiscard]] bool copy_pays(int least_rows) const { return spec_.intermediate >= 2048 && mean_rows() > least_rows; }

  /// Permuting K spares wna16 about 6% of its time, and each token's copy costs as much as that in about 64 weight
  /// rows.
  [[nodiscard]] bool permuting_pays(int tile_tokens) const {
    return can_permute_input(spec_) &&
           64 * std::min<double>(mean_rows(), tile_tokens) <= 1.0 * spec_.top_k * spec_.intermediate;
  }

  /// L2 holds about 16 MB of slot outputs anyway, and a wide expert's GEMMs dwarf them.
  [[nodiscard]] bool compacting_pays() const {
    return spec_.intermediate <= 1024 && std::int64_t{2} * tokens_ * slots_per_token(spec_) * spec_.hidden >= 16 << 20;
  }

  /// A packed stage holds few bytes, so it takes all the stages that fit to keep memory busy.
  void offer_packed_wgmma_tile(int tokens, int depth, bool copies = false, int resident_blocks = 1) {
    for (int stages = 16; stages > 2; --stages) {
      const Tile tile{256, depth, stages, 8};
      const Config config{Family::wgmma, tokens, tile, tile, copies || permuting_pays(tokens)};
      if (resident_wgmma_blocks(spec_, target_, config) == resident_blocks && offer(config)) return;
    }
  }

  void offer_packed_wgmma() {
    // Two slices in a stage halve the barriers and let decoding overlap, but an odd slice at the end is paid for twice.
    const bool odd_slices = ceil_div(spec_.hidden, 64) % 2 != 0;
    // A slice has only 32 bytes of each of wna16's rows, and each row's scales are a request of their own.
    const bool rows_are_apart = spec_.weight_layout == WeightLayout::wna16;
    for (const int tokens : {16, 32, 48, 96}) {
      if (busy_rows() > tokens + 1 || tokens > std::max(32.0, 2 * busy_rows())) continue;
      if (rows_are_apart && spec_.hidden % 256 == 0) offer_packed_wgmma_tile(tokens, 256);
      // Few experts make few, long jobs, and two of those on one SM leave others idle.
      if (local_experts(spec_) >= 64 && !rows_are_apart)
        offer_packed_wgmma_tile(tokens, odd_slices ? 64 : 128, false, 2);
      offer_packed_wgmma_tile(tokens, 128);
      offer_packed_wgmma_tile(tokens, 64);
    }
    if (copy_pays(96)) offer_packed_wgmma_tile(160, 64, true);
    // wna16's zeros and small groups would spill beside the widest tile's sums.
    if (rows_are_apart && (spec_.zero_points || spec_.group_size != 128)) offer_packed_wgmma_tile(128, 128);
    if (rows_are_apart || (!odd_slices && spec_.layout == Layout::tokens)) offer_packed_wgmma_tile(144, 128);
    if (spec_.layout != Layout::tokens) offer_packed_wgmma_tile(160, 64);
    offer_packed_wgmma_tile(144, 64);
    offer_packed_wgmma_tile(160, 64, true);
    offer_packed_wgmma_tile(96, 128);
  }

  /// While memory binds, small jobs balance best. Past that, a large tile halves the tokens' traffic from L2.
  void offer_wgmma() {
    if (!target_.has_wgmma()) return;
    if (is_bytewise(spec_)) {
      if (mean_rows() <= 16 && busiest_rows() <= 64) offer(wgmma_config(64, 256, 4));
      for (const bool copies : {false, true}) {
        Config config = wgmma_config(128, 256, 4, copies);
        for (const bool compact : {compacting_pays(), false}) {
          config.compact = compact;
          offer(config);
        }
      }
      if (busiest_rows() <= 32) offer(wgmma_config(16, 256, 6));
    } else if (is_packed(spec_)) {
      offer_packed_wgmma();
    } else {
      // Transposed weights are contiguous across a tile's rows, and DRAM prefers the longer runs.
      if (spec_.transposed && busiest_rows() <= 96 && up_tiles(256) > usual_sms)
        offer(busiest_rows() <= 64 ? wgmma_config(64, 256, 4) : wgmma_config(176, 256, 4, false, true));
      // A wider tile costs nothing under even routing, and spares a popular expert a second pass.
      if (mean_rows() <= 4 && busiest_rows() <= 32) offer(wgmma_config(32, 128, 5));
      // A narrow expert's down tiles would be too short to repay their tickets.
      if (spec_.intermediate <= 256 && !spec_.gemm_only && busiest_rows() <= 64) offer(wgmma_config(64, 256, 4));
      if (busiest_rows() <= 64) offer(wgmma_config(96, 128, 4));
      if (busiest_rows() <= 96) offer(wgmma_config(96, 128, 7));
      for (const bool paired : {true, false}) {
        for (const bool copies : {copy_pays(256), false, true}) offer(wgmma_config(176, 256, 4, copies, paired));
      }
      if (mean_rows() <= 256) offer(wgmma_config(176, 128, 5));
    }
  }

  void offer_stream() {
    const auto offer_tile = [&](int tokens, const Tile& tile) { offer({Family::stream, tokens, tile, tile}); };
    const double rows = busy_rows();
    if (rows > 96) {
      offer_tile(128, {256, 64, 3, 8});
      offer_tile(128, {128, 64, 3, 4});
    }
    if (rows > 64) {
      offer_tile(96, {128, 64, 3, 4});
      offer_tile(96, {128, 64, 3, 8});
    }
    const int tokens = rows <= 16 ? 16 : rows <= 32 ? 32 : 64;
    if (spec_.weights != WeightFormat::native) {
      // With few blocks, each must keep more bytes in flight.
      if (local_experts(spec_) <= 16) offer_tile(tokens, {128, 256, 3, 4});
      for (const Tile& tile : {Tile{128, 128, 3, 4}, Tile{128, 256, 3, 4}, Tile{64, 128, 4, 2}})
        offer_tile(tokens, tile);
    } else if (tokens < 64) {
      if (mean_rows() < 12) offer_tile(tokens, {64, 128, 3, 2});
      offer_tile(tokens, {128, 128, 3, 4});
    }
    offer_tile(tokens, {128, 64, 4, 4});
  }

  const Spec& spec_;
  const Target& target_;
  int tokens_;
  std::size_t wanted_;
  std::vector<Config> configs_;
};

}  // namespace

std::vector<int> token_ranges(int max_tokens) {
  std::vector<int> ends{1};
  while (ends.back() < max_tokens) ends.push_back(2 * ends.back());
  return ends;
}

Config default_config(const Spec& spec, const Target& target, int tokens) {
  return Chooser(spec, target, tokens, 1).take().at(0);
}

std::vector<Config> candidate_configs(const Spec& spec, const Target& target, int tokens) {
  return Chooser(spec, target, tokens, SIZE_MAX).take();
}

}  // namespace moejit::codegen
