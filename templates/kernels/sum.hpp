// Adds each token's slot outputs, which carry their routing weights already, in slot order. A thread makes one chunk.
#pragma once

#include "parts/layer.hpp"

namespace moejit::device {

template <class Layer, class Shape>
MOEJIT_DEVICE void sum(const Params& params) {
  constexpr int chunks = Layer::hidden / 8;
  constexpr int slots = Layer::slots_per_token;
  const Args& args = params.args;
  const u64 index = u64{Shape::threads} * ptx::block_index() + ptx::thread_index();
  const i64 token = static_cast<i64>(index / chunks);
  const int column = 8 * static_cast<int>(index % chunks);
  ptx::let_next_kernel_start();
  if (token >= args.tokens) return;

  // The sort was over before the GEMMs began, so its results can be read ahead of the wait.
  int rows[slots];
  MOEJIT_UNROLL
  for (int slot = 0; slot < slots; ++slot) rows[slot] = params.scratch.slot_places[token * slots + slot];
  Chunk residual{};
  if (args.residual.data != nullptr) {
    residual = *reinterpret_cast<const Chunk*>(args.residual.data + token * args.residual.stride + column);
  }
  ptx::wait_for_previous_kernel();

  const auto* parts = reinterpret_cast<const Chunk*>(params.scratch.slot_rows + column);
  float totals[8] = {};
  const auto add = [&](const Chunk& chunk) {
    MOEJIT_UNROLL
    for (int i = 0; i < 8; ++i) totals[i] += element_of<Layer::dtype>(chunk, i);
  };
  constexpr int in_flight = ceil_div(slots, ceil_div(slots, 12));
  MOEJIT_UNROLL
  for (int first = 0; first < slots; first += in_flight) {
    Chunk loaded[in_flight] = {};
    MOEJIT_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      if (first + i < slots && rows[first + i] >= 0) loaded[i] = parts[i64{rows[first + i]} * chunks];
    }
    MOEJIT_UNROLL
    for (const Chunk& chunk : loaded) add(chunk);
  }
  add(residual);

  Chunk result;
  MOEJIT_UNROLL
  for (int i = 0; i < 4; ++i) result.pairs[i] = ptx::pack<Layer::dtype>(totals[2 * i], totals[2 * i + 1]);
  *reinterpret_cast<Chunk*>(args.output.data + token * args.output.stride + column) = result;
}

}  // namespace moejit::device
