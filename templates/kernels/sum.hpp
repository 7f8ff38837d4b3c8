// Adds each token's slot outputs, which carry their routing weights already, in slot order. A thread makes one chunk.
#pragma once

#include "parts/layer.hpp"
#include "parts/slot_sum.hpp"
#include "ptx/copy.hpp"

namespace moejit::device {

template <class Layer, class Shape>
MOEJIT_DEVICE void sum(const Params& params) {
  using Part = Piece<Layer::dtype, 8>;
  constexpr int chunks = Layer::hidden / 8;
  constexpr int slots = Layer::slots_per_token;
  const Args& args = params.args;
  const u64 index = u64{Shape::threads} * ptx::block_index() + ptx::thread_index();
  const i64 token = static_cast<i64>(index / chunks);
  const int column = 8 * static_cast<int>(index % chunks);
  ptx::let_next_kernel_start();
  const bool exists = token < args.tokens;

  // The sort was over before the GEMMs began, so its results can be read ahead of the wait.
  int rows[slots];
  MOEJIT_UNROLL
  for (int slot = 0; slot < slots; ++slot) rows[slot] = exists ? params.scratch.slot_places[token * slots + slot] : -1;
  Part residual{};
  if (exists && args.residual.data != nullptr) {
    residual = *reinterpret_cast<const Part*>(args.residual.data + token * args.residual.stride + column);
  }
  ptx::wait_for_previous_kernel();

  const SlotSum total(reinterpret_cast<const Part*>(params.scratch.slot_rows + column), chunks, rows,
                      [](int) { return 1.0F; });
  if (exists) *reinterpret_cast<Part*>(args.output.data + token * args.output.stride + column) = total.finish(residual);

  if constexpr (keeps_slot_rows_in_l2<Layer>) {
    ptx::sync_warp();
    MOEJIT_UNROLL
    for (const i64 row : rows) {
      if (row >= 0 && column % 64 == 0) ptx::discard_line(params.scratch.slot_rows + row * Layer::hidden + column);
    }
  }
}

}  // namespace moejit::device
