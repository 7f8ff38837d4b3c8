// FP8 blocks: a slice of the weights as they are, and its scales in fp32.
#pragma once

#include "import/job.hpp"
#include "parts/basics.hpp"

namespace moejit::device {

MOEJIT_DEVICE float block_scale(const Stack& scales, Type type, int row, int column) {
  if (type == Type::fp32) return scales.at<float>(row, column);
  if (type == Type::bf16) return ptx::widen<Type::bf16>(scales.at<u16>(row, column));
  // In ue8m0, 0 is 2^-127, which fp32 has as a subnormal, and 255 is NaN.
  const u32 exponent = scales.at<u8>(row, column);
  return ptx::bits_float(exponent << 23 | (exponent == 0 || exponent == 255 ? 1U << 22 : 0));
}

MOEJIT_DEVICE void slice_blocks(const ImportJob& job) {
  const int expert = ptx::block_index() / job.copying_blocks();
  const int index = ptx::block_index() % job.copying_blocks() * ImportJob::threads + ptx::thread_index();
  const int first_row = job.is_down() ? 0 : job.first_row + job.first_column;
  const int first_k = job.is_down() ? job.first_column : 0;

  constexpr int chunk_bytes = sizeof(Chunk);
  const int row_chunks = job.depth() / chunk_bytes;
  const int chunks = job.rows() * row_chunks;
  if (job.weights.exists() && index < chunks) {
    job.out_weights.from(expert).at<Chunk>(0, job.half() * chunks + index) =
        job.weights.from(expert).at<Chunk>(first_row + index / row_chunks, first_k / chunk_bytes + index % row_chunks);
  }

  const int row_scales = ceil_div(job.depth(), scale_block);
  const int scales = ceil_div(job.rows(), scale_block) * row_scales;
  if (index < scales) {
    job.out_scales.from(expert).at<float>(0, job.half() * scales + index) =
        block_scale(job.scales.from(expert), job.scale_type, first_row / scale_block + index / row_scales,
                    first_k / scale_block + index % row_scales);
  }
}

}  // namespace moejit::device
