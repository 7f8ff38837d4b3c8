// Adds each token's slot outputs, which carry their routing weights already, in slot order.
#pragma once

#include "parts/layer.hpp"
#include "parts/slot_sum.hpp"
#include "ptx/copy.hpp"

namespace moejit::device {

/// Eight columns of one token.
template <class Layer>
class TokenSum {
 public:
  using Part = Piece<Layer::dtype, 8>;
  static constexpr int chunks = Layer::hidden / 8;

  /// The sort was over before the GEMMs began, so this can come before the wait for them.
  MOEJIT_DEVICE void look_up(const Params& params, int token, int chunk) {
    const bool exists = token < params.args.tokens;
    token_ = token;
    column_ = exists ? 8 * chunk : -1;
    const int* places = params.scratch.slot_places + i64{exists ? token : 0} * slots;
    const int absent = exists ? 0 : -1;
    MOEJIT_UNROLL
    for (int slot = 0; slot < slots; ++slot) rows_[slot] = places[slot] | absent;
    // The eight lanes that read a line of every slot each discard an eighth of them.
    MOEJIT_UNROLL
    for (int first = 0; keeps_slot_rows_in_l2<Layer> && first < slots; first += 8) {
      const int slot = first + lane_index() % 8;
      discarded_rows_[first / 8] = places[smaller(slot, slots - 1)] | (slot < slots ? absent : -1);
    }
    const Rows& residual = params.args.residual;
    residual_ = exists && residual.data != nullptr ? *part_of(residual) : Part{};
  }

  [[nodiscard]] MOEJIT_DEVICE Part total(const Params& params) const {
    const auto* first = reinterpret_cast<const Part*>(params.scratch.slot_rows + column_);
    return SlotSum(first, chunks, rows_, [](int) { return 1.0F; }).finish(residual_);
  }

  /// The whole warp calls it, with adjacent chunks.
  MOEJIT_DEVICE void store(const Params& params, const Part& total) const {
    if (column_ >= 0) *part_of(params.args.output) = total;
    if constexpr (keeps_slot_rows_in_l2<Layer>) {
      ptx::sync_warp();
      MOEJIT_UNROLL
      for (const int row : discarded_rows_) {
        if (row >= 0) ptx::discard_line(params.scratch.slot_rows + i64{row} * Layer::hidden + (column_ & -64));
      }
    }
  }

 private:
  static constexpr int slots = Layer::slots_per_token;

  [[nodiscard]] MOEJIT_DEVICE Part* part_of(const Rows& rows) const {
    return reinterpret_cast<Part*>(rows.data + token_ * rows.stride + column_);
  }

  int token_;
  int column_;  // -1 past the last token
  int rows_[slots];
  int discarded_rows_[ceil_div(slots, 8)];
  Part residual_;
};

/// All the blocks share the output in rounds, in which each of a block's `Threads` makes `InFlight` chunks.
/// `wait_for_gemms` returns once the slot outputs are there.
template <class Layer, int Threads, int InFlight, class Wait>
MOEJIT_DEVICE void sum_tokens(const Params& params, int thread, Wait wait_for_gemms) {
  using Sum = TokenSum<Layer>;
  const u32 stride = Threads * ptx::block_count();
  u32 chunk = Threads * ptx::block_index() + thread;
  int token = 0;
  Sum next[InFlight] = {};
  // Each round looks up the next one's rows. The first has nothing else to do but wait.
  MOEJIT_NO_UNROLL
  for (bool first = true, more = true; more; first = false) {
    Sum now[InFlight];
    MOEJIT_UNROLL
    for (int i = 0; i < InFlight; ++i, chunk += stride) {
      token += static_cast<int>(chunk / Sum::chunks);
      chunk %= Sum::chunks;
      if (i == 0) more = ptx::ballot(token < params.args.tokens) != 0;
      now[i] = next[i];
      next[i].look_up(params, token, static_cast<int>(chunk));
    }
    if (first) {
      wait_for_gemms();
      continue;
    }
    typename Sum::Part totals[InFlight];
    MOEJIT_UNROLL
    for (int i = 0; i < InFlight; ++i) totals[i] = now[i].total(params);
    MOEJIT_UNROLL
    for (int i = 0; i < InFlight; ++i) now[i].store(params, totals[i]);
  }
}

}  // namespace moejit::device
