// Act-order: a stable sort of columns by their g_idx. Groups have known sizes, so each is found without the others.
#pragma once

#include "import/job.hpp"
#include "parts/basics.hpp"

namespace moejit::device {

constexpr int no_column = -1;

/// A warp calls `put(position, column)` for every sorted position of one group, if there is such a group. One with too
/// few or too many columns gets `no_column` throughout.
template <class Put>
MOEJIT_DEVICE void sort_group(const Stack& group_index, int columns, int group_size, int group, Put put) {
  constexpr int loads_in_flight = 8;
  const int first = group * group_size;
  const int size = smaller(group_size, columns - first);
  if (size <= 0) return;
  int found = 0;
  for (int start = 0; start < columns; start += 32 * loads_in_flight) {
    bool belongs[loads_in_flight];
    MOEJIT_UNROLL
    for (int i = 0; i < loads_in_flight; ++i) {
      const int column = start + 32 * i + lane_index();
      belongs[i] = (group_index.at<int>(0, smaller(column, columns - 1)) == group) & (column < columns);
    }
    MOEJIT_UNROLL
    for (int i = 0; i < loads_in_flight; ++i) {
      const u32 members = ptx::ballot(belongs[i]);
      const int rank = found + ptx::count_bits(members & ((1U << lane_index()) - 1));
      if (belongs[i] && rank < size) put(first + rank, start + 32 * i + lane_index());
      found += ptx::count_bits(members);
    }
  }
  if (found == size) return;
  ptx::sync_warp();
  for (int rank = lane_index(); rank < size; rank += 32) put(first + rank, no_column);
}

template <class Format>
constexpr int group_size_in(int columns) {
  constexpr int size = checkpoint_group(Format::packing);
  return size == 0 ? columns : size;
}

template <class Format>
MOEJIT_DEVICE void sort_input_columns(const ImportJob& job) {
  const int blocks = job.sorting_blocks(checkpoint_group(Format::packing));
  const int expert = ptx::block_index() / blocks;
  const Stack order = job.input_order.from(expert);
  sort_group(job.gate_group_index.from(expert), job.hidden, group_size_in<Format>(job.hidden),
             ptx::block_index() % blocks * ImportJob::warps + warp_index(),
             [&](int position, int column) { order.at<int>(0, position) = column; });
}

/// Puts the columns of the down projection that sort to `count` positions from `first` in shared memory. Every block
/// finds its own, because the whole order would need memory that the layer does not have.
template <class Format>
MOEJIT_DEVICE const int* sort_strip(const ImportJob& job, int expert, int first, int count) {
  int* columns = reinterpret_cast<int*>(ptx::shared_memory());
  const int size = group_size_in<Format>(job.full_width);
  const int group = first / size + warp_index();
  if (group * size < first + count) {
    sort_group(job.down_group_index.from(expert), job.full_width, size, group, [&](int position, int column) {
      if (position >= first && position < first + count) columns[position - first] = column;
    });
  }
  ptx::sync_block();
  return columns;
}

}  // namespace moejit::device
