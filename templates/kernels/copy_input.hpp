// Copies the input, into expert order or once for each token, in the form that the up GEMM reads: as it is, in 8 bits,
// back from 8 bits, or with its columns in each expert's own order or in the one that wna16 decodes fastest. A warp
// takes a run of one token's columns, and serves all of its slots.
#pragma once

#include "parts/decode.hpp"
#include "parts/quantize.hpp"
#include "parts/shared_tile.hpp"

namespace moejit::device {

template <class Layer, class Shape>
class InputCopier {
 public:
  static MOEJIT_DEVICE void run(const Params& params) {
    constexpr int warps = Shape::threads / 32;
    const Scratch& scratch = params.scratch;
    if constexpr (Shape::sorts) ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if constexpr (!Shape::goes_by_tiles) {
      const i64 index = i64{ptx::block_index()} * warps + warp_index();
      const int token = static_cast<int>(index / runs);
      if (token >= params.args.tokens) return;
      const int first = token * Layer::slots_per_token;
      copy_run(params, token, static_cast<int>(index % runs), Shape::sorts ? scratch.slot_places + first : &token,
               scratch.slot_experts + first);
      // A copy for each token needs nothing of the sort, and runs beside it. It only must not end first.
      if constexpr (!Shape::sorts) ptx::wait_for_previous_kernel();
    } else {
      // Going by tiles leaves out the rows past the counts.
      const int row_tile = ptx::block_index() / Shape::blocks_per_tile;
      if (row_tile >= scratch.queue->tiles) return;
      const RowTile tile = scratch.tiles[row_tile];
      MOEJIT_NO_UNROLL
      for (int index = ptx::block_index() % Shape::blocks_per_tile * warps + warp_index(); index < tile.rows * runs;
           index += Shape::blocks_per_tile * warps) {
        const int row = tile.first_row + index / runs;
        copy_run(params, input_row<Layer>(params, row), index % runs, &row, &tile.expert);
      }
    }
  }

 private:
  using Up = Gemm<Layer, true>;
  static constexpr int copies = Shape::sorts && !Shape::goes_by_tiles ? Layer::slots_per_token : 1;
  static constexpr int in_flight = Shape::run_columns / 256;
  static constexpr int runs = ceil_div(Layer::hidden, Shape::run_columns);

  static MOEJIT_DEVICE void copy_run(const Params& params, int token, int run, const int* rows, const int* experts) {
    const Args& args = params.args;
    const u16* input = args.input.data + token * args.input.stride;
    const auto for_each_chunk = [&](auto work) {
      MOEJIT_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        const int column = run * Shape::run_columns + 256 * i + 8 * lane_index();
        if (Layer::hidden % Shape::run_columns == 0 || column < Layer::hidden) work(i, column);
      }
    };
    Chunk wide[in_flight] = {};
    Quantized narrow[in_flight] = {};
    for_each_chunk([&](int i, int column) {
      if constexpr (Layer::quantized_input) {
        narrow[i] = {*reinterpret_cast<const EightBytes*>(input + column / 2),
                     *given_scale<Up>(args, token, column / scale_block)};
        if constexpr (!Shape::quantizes) wide[i] = dequantize(narrow[i]);
      } else if constexpr (!Layer::act_order) {
        wide[i] = *reinterpret_cast<const Chunk*>(input + column);
      }
    });
    if constexpr (Shape::quantizes && !Layer::quantized_input) {
      MOEJIT_UNROLL
      for (int i = 0; i < in_flight; ++i) narrow[i] = quantize<Up>(args, wide[i]);
    }
    if constexpr (Shape::permutes_k) {
      MOEJIT_UNROLL
      for (Chunk& chunk : wide) chunk = permute(chunk);
    }

    constexpr int batch = Layer::act_order ? 1 : smaller(copies, 8);
    MOEJIT_NO_UNROLL
    for (int first = 0; first < copies; first += batch) {
      int places[batch];
      MOEJIT_UNROLL
      for (int j = 0; j < batch; ++j) places[j] = first + j < copies ? rows[first + j] : -1;
      MOEJIT_UNROLL
      for (const i64 row : places) {
        if (row < 0) continue;
        for_each_chunk([&](int i, int column) {
          if constexpr (Layer::act_order)
            wide[i] = reorder(input, args.input_order + experts[first] * Layer::hidden + column);
          if constexpr (Shape::quantizes) {
            u8* bytes = Shape::sorts ? reinterpret_cast<u8*>(params.scratch.slot_rows + row * Layer::hidden)
                                     : params.scratch.input_bytes + row * Layer::hidden;
            store_quantized<Up>(params.scratch, bytes, row, column, narrow[i]);
          } else {
            *reinterpret_cast<Chunk*>(params.scratch.slot_rows + row * Layer::hidden + column) = wide[i];
          }
        });
      }
    }
  }

  static MOEJIT_DEVICE Chunk dequantize(const Quantized& value) {
    using Exact = Pairs<Type::bf16>;
    Chunk chunk;
    MOEJIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 pair = Exact::from_bytes<byte_type<Layer>>(value.bytes.words[i / 2], i % 2);
      chunk.pairs[i] = ptx::pack<Layer::dtype>(element_of<Type::bf16>(pair, 0) * value.scale,
                                               element_of<Type::bf16>(pair, 1) * value.scale);
    }
    return chunk;
  }

  /// A quad's 32 of K, in the order in which its lanes decode a word of wna16's each: lane i takes every lane's pair i.
  static MOEJIT_DEVICE Chunk permute(const Chunk& eight) {
    Chunk chunk;
    pair_as_nibbles(chunk.pairs, eight);
    MOEJIT_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int distance = 1 + i / 2;
      u32& low = chunk.pairs[i % 2 * (3 - distance)];
      u32& high = (&low)[distance];
      const bool is_high = (lane_index() & distance) != 0;
      const u32 other = ptx::shuffle(is_high ? low : high, lane_index() ^ distance);
      low = is_high ? other : low;
      high = is_high ? high : other;
    }
    return chunk;
  }

  static MOEJIT_DEVICE Chunk reorder(const u16* input, const int* order) {
    Chunk chunk{};
    MOEJIT_UNROLL
    for (int i = 0; i < 8; ++i) {
      chunk.pairs[i / 2] |= (is_index(order[i], Layer::hidden) ? u32{input[order[i]]} : 0) << 16 * (i % 2);
    }
    return chunk;
  }
};

template <class Layer, class Shape>
MOEJIT_DEVICE void copy_input(const Params& params) {
  InputCopier<Layer, Shape>::run(params);
}

}  // namespace moejit::device
