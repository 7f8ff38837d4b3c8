// Expand, activation and sum. An output row is Shape::pieces pieces of Shape::elements elements. A warp keeps to one
// row, and each of its threads makes Shape::depth pieces.
#pragma once

#include "ops/jobs.hpp"
#include "parts/activation.hpp"
#include "parts/slot_sum.hpp"
#include "parts/table.hpp"

namespace moejit::device {

template <class Shape>
struct RowShare {
  int row;
  int first_piece;

  /// Returns once the tensors may be touched.
  static MOEJIT_DEVICE RowShare start() {
    constexpr int warps_per_row = ceil_div(Shape::pieces, 32 * Shape::depth);
    const u32 warp = static_cast<u32>(ptx::block_index()) * (Shape::threads / 32) + warp_index();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    return {static_cast<int>(warp / warps_per_row),
            static_cast<int>(warp % warps_per_row) * 32 * Shape::depth + lane_index()};
  }

  /// Calls `work(i, piece)` for this thread's i-th piece.
  template <class Work>
  MOEJIT_DEVICE void for_each_piece(Work work) const {
    MOEJIT_UNROLL
    for (int i = 0; i < Shape::depth; ++i) {
      const int piece = first_piece + 32 * i;
      if (Shape::pieces % (32 * Shape::depth) == 0 || piece < Shape::pieces) work(i, piece);
    }
  }
};

template <class Part, class Shape>
MOEJIT_DEVICE Part* row_of(const Table& table, int row) {
  return reinterpret_cast<Part*>(static_cast<u8*>(table.data) + row * table.stride * (sizeof(Part) / Shape::elements));
}

template <class Layer, class Shape>
MOEJIT_DEVICE void expand_rows(const RowJob& job) {
  using Part = Bits<Shape::piece_bytes>;
  const auto share = RowShare<Shape>::start();
  if (share.row >= job.output_rows) return;
  const int slot = load_index(job.indices, 0, share.row);
  Part loaded[Shape::depth] = {};
  if (is_index(slot, job.input_rows * Layer::top_k)) {
    const Part* input = row_of<Part, Shape>(job.input, slot / Layer::top_k);
    share.for_each_piece([&](int i, int piece) { loaded[i] = input[piece]; });
  }
  share.for_each_piece([&](int i, int piece) { row_of<Part, Shape>(job.output, share.row)[piece] = loaded[i]; });
}

template <class Layer, class Shape>
MOEJIT_DEVICE void activate_rows(const RowJob& job) {
  using Part = Piece<Layer::dtype, Shape::elements>;
  const auto share = RowShare<Shape>::start();
  if (share.row >= job.output_rows) return;
  const Part* input = row_of<Part, Shape>(job.input, share.row);
  Part loaded[Shape::depth][2] = {};
  share.for_each_piece([&](int i, int piece) {
    loaded[i][0] = input[Layer::interleaved ? 2 * piece : piece];
    if constexpr (Layer::gated) loaded[i][1] = input[Layer::interleaved ? 2 * piece + 1 : Shape::pieces + piece];
  });
  share.for_each_piece([&](int i, int piece) {
    const auto element = [&](int j) { return loaded[i][j / Part::count][j % Part::count]; };
    float values[Part::count];
    MOEJIT_UNROLL
    for (int j = 0; j < Part::count; ++j) {
      values[j] = Layer::interleaved ? activate<Layer>(element(2 * j), element(2 * j + 1))
                                     : activate<Layer>(element(j), element(Part::count + j));
    }
    row_of<Part, Shape>(job.output, share.row)[piece] = Part::rounded(values);
  });
}

/// The input row of a token's choice, or -1 if the slot is dropped.
template <class Layer>
MOEJIT_DEVICE int row_of_choice(const RowJob& job, int token, int choice) {
  int row = token * Layer::top_k + choice;
  if (job.indices.data != nullptr) row = load_index(job.indices, token, choice);
  bool kept = job.mask.data == nullptr || static_cast<const u8*>(job.mask.data)[token * job.mask.stride + choice] == 0;
  if (job.ids.data != nullptr) {
    const int id = load_index(job.ids, token, choice);
    kept &= job.expert_map == nullptr ? id >= 0 : is_index(id, job.mapped_experts) && job.expert_map[id] >= 0;
  }
  return kept && is_index(row, job.input_rows) ? row : -1;
}

/// Unless the call `Selects`, a token's rows are its own k, and their loads wait for no other.
template <class Layer, class Shape, bool Selects>
MOEJIT_DEVICE void sum_token(const RowJob& job) {
  using Part = Piece<Layer::dtype, Shape::elements>;
  const auto share = RowShare<Shape>::start();
  const int token = share.row;
  if (token >= job.output_rows) return;

  // Lane j looks up choice j for the whole warp.
  const int choice = smaller(lane_index(), Layer::top_k - 1);
  const bool weighted = job.weights.data != nullptr;
  const u32 weight_bits = weighted ? load_float_bits(job.weights, token, choice) : 0;
  const int own_row = Selects ? row_of_choice<Layer>(job, token, choice) : 0;
  int rows[Layer::top_k];
  MOEJIT_UNROLL
  for (int j = 0; j < Layer::top_k; ++j) rows[j] = Selects ? ptx::shuffle(own_row, j) : j;
  const auto weight_of = [&](int j) {
    return ptx::shuffle(own_row < 0 ? 0.0F : weighted ? decode_float(weight_bits, job.weights.type) : 1.0F, j);
  };

  // A lane past the row's end repeats its last piece, to stay for the shuffles.
  const int piece = smaller(share.first_piece, Shape::pieces - 1);
  const bool exists = share.first_piece == piece;
  Part residual{};
  if (job.residual.data != nullptr && exists) residual = row_of<Part, Shape>(job.residual, token)[piece];
  const Part* first = row_of<Part, Shape>(job.input, Selects ? 0 : token * Layer::top_k) + piece;
  const u64 stride = static_cast<u32>(job.input.stride) / Part::count;
  const SlotSum<Part> total(
      rows, [&](u32 row) { return first[stride * row]; }, weight_of);
  if (exists) row_of<Part, Shape>(job.output, token)[piece] = total.finish(residual, job.scale);
}

template <class Layer, class Shape>
MOEJIT_DEVICE void sum_rows(const RowJob& job) {
  if (job.indices.data == nullptr && job.mask.data == nullptr && job.ids.data == nullptr) {
    sum_token<Layer, Shape, false>(job);
  } else {
    sum_token<Layer, Shape, true>(job);
  }
}

}  // namespace moejit::device
