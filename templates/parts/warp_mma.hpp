// One warp's share of one stage, on mma.sync.
#pragma once

#include "parts/weight_tile.hpp"

namespace moejit::device {

template <class G>
class WarpMma {
 public:
  MOEJIT_DEVICE explicit WarpMma(const Args& args) {
    if constexpr (clamps) {
      const float limit = largest_byte<Layer> * G::static_scale(args);
      limit_ = ptx::pack<Layer::dtype>(limit, limit);
    }
  }

  /// Adds to sums[m][4 * n ...] the product of 16 weight rows from `first_row + 16 * m` and 8 tokens from
  /// `first_token + 8 * n`. Token blocks from `token_count` on are skipped. `meanwhile` runs once, among the MMAs.
  template <class S, class Weights, class Tokens, int RowBlocks, int Sums, class Meanwhile>
  MOEJIT_DEVICE void multiply(S /*storage*/, float (&sums)[RowBlocks][Sums], Weights& weights, u32 first_row,
                              Tokens& tokens, u32 first_token, int token_count, Meanwhile meanwhile) const {
    const auto add_to = [&](float(&target)[RowBlocks][Sums], u32 first_k) {
      MOEJIT_UNROLL
      for (u32 k = first_k; k < first_k + Weights::scale_depth; k += Weights::span) {
        MOEJIT_UNROLL
        for (int term = 0; term < Weights::terms; ++term) {
          u32 a[RowBlocks][Weights::span / 16][4];
          MOEJIT_UNROLL
          for (u32 m = 0; m < RowBlocks; ++m) weights.template load<S>(a[m], first_row + 16 * m, k, term);
          if (term == 0 && k == smaller(Weights::span, Weights::depth - Weights::span)) meanwhile();
          multiply_span<Weights::k_order>(target, a, tokens, first_token, token_count, k);
        }
      }
    };
    if constexpr (!Weights::scaled) {
      add_to(sums, 0);
    } else {
      MOEJIT_UNROLL
      for (u32 block = 0; block < Weights::depth / Weights::scale_depth; ++block) {
        float unscaled[RowBlocks][Sums] = {};
        add_to(unscaled, block * Weights::scale_depth);
        MOEJIT_UNROLL
        for (int i = 0; i < RowBlocks * Sums; ++i) {
          const float scale = weights.scales[block][first_row + i / Sums * 16 + i / 2 % 2 * 8 + lane_index() / 4];
          sums[i / Sums][i % Sums] += G::scale_gain * scale * unscaled[i / Sums][i % Sums];
        }
      }
    }
  }

 private:
  using Layer = typename G::Layer;
  /// These kernels keep 16-bit activations, so all that is left of a static scale is its range.
  static constexpr bool clamps = Layer::static_scales && !(G::up && Layer::quantized_input);

  /// Eight tokens' fragments for `step` and the next step of the span that starts at `first_chunk`.
  template <KOrder Order, int Tokens, int Depth>
  static MOEJIT_DEVICE void load_tokens(u32 (&b)[4], SharedTile<Tokens, Depth>& tokens, u32 first_token,
                                        u32 first_chunk, u32 step) {
    const auto lane = static_cast<u32>(lane_index());
    constexpr u32 lines = smaller(Tokens, 8);
    if constexpr (Order == KOrder::natural) {
      ptx::load_matrices<false>(b, tokens.at(first_token + lane % lines, first_chunk + 2 * step + lane / 8));
    } else {
      const u32 chunk = Order == KOrder::nibbles ? 2 * step + lane % 4 : step / 2 + lane % 4 * 2;
      const Chunk eight = *tokens.at(first_token + lane / 4 % lines, first_chunk + chunk);
      MOEJIT_UNROLL
      for (int i = 0; i < 4; ++i) b[i] = eight.pairs[i];
      if constexpr (Order == KOrder::nibbles) pair_as_nibbles(b, eight);
    }
  }

  template <KOrder Order, int RowBlocks, int Sums, int Steps, int Tokens, int Depth>
  MOEJIT_DEVICE void multiply_span(float (&sums)[RowBlocks][Sums], const u32 (&a)[RowBlocks][Steps][4],
                                   SharedTile<Tokens, Depth>& tokens, u32 first_token, int token_count, u32 k) const {
    MOEJIT_UNROLL
    for (int n = 0; n < Sums / 4; ++n) {
      if (n > 0 && 8 * n >= token_count) break;
      MOEJIT_UNROLL
      for (int pair = 0; pair < Steps; pair += 2) {
        u32 b[4];
        load_tokens<Order>(b, tokens, first_token + 8 * n, k / 8, pair);
        MOEJIT_UNROLL
        for (int i = 0; clamps && i < 4; ++i) b[i] = ptx::clamp_pairs<Layer::dtype>(b[i], limit_);
        MOEJIT_UNROLL
        for (int i = 0; i < 2 * RowBlocks; ++i) {
          const int step = i / RowBlocks;
          ptx::mma<Layer::dtype>(&sums[i % RowBlocks][4 * n], a[i % RowBlocks][pair + step], b[2 * step],
                                 b[2 * step + 1]);
        }
      }
    }
  }

  u32 limit_ = 0;
};

}  // namespace moejit::device
