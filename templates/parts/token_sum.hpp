// Adds each token's slot outputs, which carry their routing weights already, in slot order.
#pragma once

#include "parts/layer.hpp"
#include "parts/slot_formats.hpp"
#include "parts/slot_sum.hpp"
#include "ptx/copy.hpp"

namespace moejit::device {

/// One part of one token.
template <class Layer, class Slots>
class TokenSum {
 public:
  using Result = typename Slots::Result;
  static constexpr int parts = Layer::hidden / Result::count;

  /// The sort was over before the GEMMs began, so this can come before the wait for them.
  MOEJIT_DEVICE void look_up(const Params& params, int token, int part) {
    const bool exists = token < params.args.tokens;
    token_ = token;
    part_ = exists ? part : -1;
    const int* places = params.scratch.slot_places + i64{exists ? token : 0} * slots;
    const int absent = exists ? 0 : -1;
    MOEJIT_UNROLL
    for (int slot = 0; slot < slots; ++slot) rows_[slot] = places[slot] | absent;
    MOEJIT_UNROLL
    for (int i = 0; keeps_slot_rows_in_l2<Layer> && i < discards; ++i) {
      const int slot = discarded_line(i) / Slots::lines;
      discarded_rows_[i] = places[smaller(slot, slots - 1)] | (slot < slots ? absent : -1);
    }
    const Rows& residual = params.args.residual;
    residual_ = exists && residual.data != nullptr ? Slots::read(row_in(residual), part) : Result{};
  }

  [[nodiscard]] MOEJIT_DEVICE Result total(const Params& params) const {
    const auto load = Slots::loader(params.scratch.slot_rows, larger(part_, 0));
    return SlotSum<Result>(rows_, load, [](int) { return 1.0F; }).finish(residual_);
  }

  /// The whole warp calls it, with adjacent parts.
  MOEJIT_DEVICE void store(const Params& params, const Result& total) const {
    if (part_ >= 0) Slots::write(row_in(params.args.output), part_, total);
    if constexpr (keeps_slot_rows_in_l2<Layer>) {
      ptx::sync_warp();
      MOEJIT_UNROLL
      for (int i = 0; i < discards; ++i) {
        const u32 line = static_cast<u32>(part_) / Slots::sharers * Slots::lines + discarded_line(i) % Slots::lines;
        if (discarded_rows_[i] >= 0)
          ptx::discard_line(params.scratch.slot_rows + 64 * line + i64{discarded_rows_[i]} * Layer::hidden);
      }
    }
  }

 private:
  static constexpr int slots = Layer::slots_per_token;
  /// The lanes that read some lines of every slot take turns to discard them.
  static constexpr int discards = ceil_div(slots * Slots::lines, Slots::sharers);
  static MOEJIT_DEVICE int discarded_line(int turn) { return turn * Slots::sharers + lane_index() % Slots::sharers; }

  [[nodiscard]] MOEJIT_DEVICE u16* row_in(const Rows& rows) const { return rows.data + token_ * rows.stride; }

  int token_;
  int part_;  // -1 past the last token
  int rows_[slots];
  int discarded_rows_[discards];
  Result residual_;
};

/// All the blocks share the output in rounds, in which each of a block's `Threads` makes `InFlight` parts.
/// `wait_for_gemms` returns once the slot outputs are there.
template <class Layer, class Slots, int Threads, int InFlight, class Wait>
MOEJIT_DEVICE void sum_tokens(const Params& params, int thread, Wait wait_for_gemms) {
  using Sum = TokenSum<Layer, Slots>;
  const u32 stride = Threads * ptx::block_count();
  u32 part = Threads * ptx::block_index() + thread;
  int token = 0;
  Sum next[InFlight] = {};
  // Each round looks up the next one's rows. The first has nothing else to do but wait.
  MOEJIT_NO_UNROLL
  for (bool first = true, more = true; more; first = false) {
    Sum now[InFlight];
    MOEJIT_UNROLL
    for (int i = 0; i < InFlight; ++i, part += stride) {
      token += static_cast<int>(part / Sum::parts);
      part %= Sum::parts;
      if (i == 0) more = ptx::ballot(token < params.args.tokens) != 0;
      now[i] = next[i];
      next[i].look_up(params, token, static_cast<int>(part));
    }
    if (first) {
      wait_for_gemms();
      continue;
    }
    typename Sum::Result totals[InFlight];
    MOEJIT_UNROLL
    for (int i = 0; i < InFlight; ++i) totals[i] = now[i].total(params);
    MOEJIT_UNROLL
    for (int i = 0; i < InFlight; ++i) now[i].store(params, totals[i]);
  }
}

}  // namespace moejit::device
