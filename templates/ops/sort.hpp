// Align and token index: a stable counting sort of the slots by local expert.
// A block needs each expert's count before, within and after its own slots. It counts its whole chunk itself, which
// costs less than a launch while that is short. Only where there are several chunks does a first kernel count them all.
#pragma once

#include "ops/jobs.hpp"
#include "parts/prefix_sum.hpp"
#include "parts/router.hpp"

namespace moejit::device {

/// Reads the local experts of slots `first`, `first + step` and so on; -1 from `end` on.
template <class Layer, int N>
MOEJIT_DEVICE void load_experts(const SortJob& job, int first, int step, int end, int (&experts)[N]) {
  const auto load_as = [&](const auto* ids) {
    MOEJIT_UNROLL
    for (int i = 0; i < N; ++i) {
      const i64 id = first + i * step < end ? i64{ids[first + i * step]} : -1;
      experts[i] = id == static_cast<int>(id) ? static_cast<int>(id) : -1;
    }
  };
  if (job.ids.type == Type::int32) {
    load_as(static_cast<const int*>(job.ids.data));
  } else if (job.ids.type == Type::int64) {
    load_as(static_cast<const i64*>(job.ids.data));
  } else if (job.ids.type == Type::int8) {
    load_as(static_cast<const signed char*>(job.ids.data));
  } else {
    load_as(static_cast<const u8*>(job.ids.data));
  }
  MOEJIT_UNROLL
  for (int& expert : experts) expert = local_expert<Layer>(job, expert);
}

/// Adds each slot of a chunk to the histogram that `counts_for(slot)` gives.
template <class Layer, class Shape, class CountsFor>
MOEJIT_DEVICE void count_chunk(const SortJob& job, int chunk, CountsFor counts_for) {
  const int end = smaller((chunk + 1) * job.chunk_slots, job.slots);
  MOEJIT_NO_UNROLL
  for (int first = chunk * job.chunk_slots + ptx::thread_index(); first < end; first += Shape::depth * Shape::threads) {
    int experts[Shape::depth];
    load_experts<Layer>(job, first, Shape::threads, end, experts);
    MOEJIT_UNROLL
    for (int i = 0; i < Shape::depth; ++i) {
      if (experts[i] >= 0) ptx::atomic_add(counts_for(first + i * Shape::threads) + experts[i], 1);
    }
  }
}

template <class Shape, class Work>
MOEJIT_DEVICE void share_in_block(int count, Work work) {
  MOEJIT_NO_UNROLL
  for (int i = ptx::thread_index(); i < count; i += Shape::threads) work(i);
}

template <class Layer, class Shape>
MOEJIT_DEVICE void count_slots(const SortJob& job) {
  constexpr int experts = Layer::local_experts;
  int* counts = shared_as<int[experts], Shape::shared_bytes>();
  share_in_block<Shape>(experts, [&](int expert) { counts[expert] = 0; });
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  count_chunk<Layer, Shape>(job, ptx::block_index(), [&](int) { return counts; });
  ptx::sync_block();
  share_in_block<Shape>(experts, [&](int i) { job.chunk_counts[ptx::block_index() * experts + i] = counts[i]; });
}

template <class Layer, class Shape>
class SlotPlacer {
 public:
  MOEJIT_DEVICE explicit SlotPlacer(const SortJob& job)
      : job_(job), shared_(shared_as<Shared, Shape::shared_bytes>()) {}

  MOEJIT_DEVICE void run() {
    const int chunk = job_.chunk_blocks.divide(ptx::block_index());
    const int first_warp = ptx::block_index() * warps;
    const int first_slot = (first_warp + warp_index()) * job_.warp_slots.value();
    if (Shape::early && job_.chunks == 1) ptx::let_next_kernel_start();
    share_in_block<Shape>((warps + 2) * experts, [&](int i) { shared_.counts[i] = 0; });
    ptx::sync_block();
    // `count_slots` has waited already, so the ids can be read while it runs.
    if (job_.chunks == 1) ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    int expert[1];
    load_experts<Layer>(job_, first_slot + lane_index(), 0, job_.slots, expert);
    count_chunk<Layer, Shape>(job_, chunk, [&](int slot) {
      return counts_of(smaller(larger(job_.warp_slots.divide(slot) - first_warp, -1), warps));
    });
    if (job_.chunks > 1) {
      ptx::wait_for_previous_kernel();
      add_other_chunks(chunk);
    }
    ptx::sync_block();
    share_in_block<Shape>(experts, [&](int i) { accumulate(i); });
    ptx::sync_block();
    if (warp_index() == warps - 1) lay_out_experts();
    const u32 peers = lanes_with(expert[0]);
    ptx::sync_block();
    place(first_slot, expert, peers);
    pad();
  }

 private:
  static constexpr int experts = Layer::local_experts;
  static constexpr int warps = Shape::threads / 32;

  struct Shared {
    alignas(16) int padded[experts];
    alignas(16) int starts[experts];
    int counts[(warps + 2) * experts];
    int used;
  };

  /// Warp -1 stands for all the slots before this block's, and warp `warps` for those after.
  [[nodiscard]] MOEJIT_DEVICE int* counts_of(int warp) const { return shared_.counts + (warp + 1) * experts; }

  MOEJIT_DEVICE void add_other_chunks(int own_chunk) {
    // With fewer experts than threads, several threads share an expert's chunks.
    constexpr int sharers = smaller(larger(Shape::threads / experts, 1), ceil_div(Shape::most_chunks, 4));
    share_in_block<Shape>(sharers * experts, [&](int i) {
      int before = 0;
      int after = 0;
      MOEJIT_UNROLL
      for (int j = 0; j < ceil_div(Shape::most_chunks, sharers); ++j) {
        const int chunk = i / experts + j * sharers;
        const int count = chunk < job_.chunks ? job_.chunk_counts[i + j * sharers * experts] : 0;
        before += chunk < own_chunk ? count : 0;
        after += chunk > own_chunk ? count : 0;
      }
      ptx::atomic_add(counts_of(-1) + i % experts, before);
      ptx::atomic_add(counts_of(warps) + i % experts, after);
    });
  }

  /// Makes each warp's count include all the earlier ones, so that the last is the expert's total.
  MOEJIT_DEVICE void accumulate(int expert) {
    int counts[warps + 2];
    MOEJIT_UNROLL
    for (int warp = -1; warp <= warps; ++warp) counts[warp + 1] = counts_of(warp)[expert];
    int total = 0;
    MOEJIT_UNROLL
    for (int warp = -1; warp <= warps; ++warp) counts_of(warp)[expert] = total += counts[warp + 1];
    const int rows = job_.block_rows.value();
    shared_.padded[expert] = job_.block_rows.divide(total + rows - 1) * rows;
  }

  MOEJIT_DEVICE void lay_out_experts() {
    const int used =
        prefix_sum<experts>(shared_.starts, job_.entry_count, [&](int expert) { return shared_.padded[expert]; });
    if (lane_index() == 0) shared_.used = used;
  }

  /// One vote for each bit: `match.any` takes a turn for each distinct value.
  static MOEJIT_DEVICE u32 lanes_with(int expert) {
    u32 lanes = ptx::ballot(expert >= 0);
    MOEJIT_UNROLL
    for (int bit = 1; bit < experts; bit *= 2) {
      const bool set = (expert & bit) != 0;
      lanes &= ptx::ballot(set) ^ (set ? 0 : ~0U);
    }
    return lanes;
  }

  MOEJIT_DEVICE void place(int first, int (&next)[1], u32 peers) {
    const int end = smaller(first + job_.warp_slots.value(), job_.slots);
    int* placed = counts_of(warp_index() - 1);
    MOEJIT_NO_UNROLL
    while (first < end) {
      const int slot = first + lane_index();
      const int expert = next[0];
      first += 32;
      if (first < end) load_experts<Layer>(job_, slot + 32, 0, end, next);
      const int rank = expert < 0 ? 0 : placed[expert] + ptx::count_bits(peers & ((1U << lane_index()) - 1));
      const int row = expert < 0 ? -1 : shared_.starts[expert] + rank;
      if (job_.slot_rows != nullptr && slot < end) job_.slot_rows[slot] = row;
      if (job_.kept_slots != nullptr && slot < end) job_.kept_slots[slot] = expert < 0 ? -1 : slot;
      if (is_index(row, job_.entry_count)) {
        job_.entries[row] = job_.slots_per_number.divide(slot);
        const int block = job_.block_rows.divide(row);
        if (block < job_.block_count && block * job_.block_rows.value() == row) job_.block_experts[block] = expert;
      }
      if (first >= end) break;
      ptx::sync_warp();
      if (expert >= 0 && peers >> lane_index() == 1) placed[expert] = rank + 1;
      ptx::sync_warp();
      peers = lanes_with(next[0]);
    }
  }

  /// The whole grid shares this. The last warps take the first experts, since they are the likeliest to be idle.
  MOEJIT_DEVICE void pad() {
    const int warp = (warps - 1 - warp_index()) * ptx::block_count() + ptx::block_index();
    const int all_warps = warps * ptx::block_count();
    MOEJIT_NO_UNROLL
    for (int expert = warp; expert < experts; expert += all_warps) {
      const int start = shared_.starts[expert];
      const int count = counts_of(warps)[expert];
      fill(job_.entries, start + count + lane_index(), smaller(start + shared_.padded[expert], job_.entry_count), 32,
           job_.padding);
      if (job_.counts != nullptr && lane_index() == 0) job_.counts[expert] = count;
    }
    const int thread = 32 * warp + lane_index();
    const int used = shared_.used;
    fill(job_.entries, used + thread, job_.entry_count, 32 * all_warps, job_.padding);
    fill(job_.block_experts, job_.block_rows.divide(used) + thread, job_.block_count, 32 * all_warps, job_.tail_expert);
    if (thread == 0 && job_.used != nullptr) *job_.used = used;
  }

  static MOEJIT_DEVICE void fill(int* values, int first, int end, int step, int value) {
    MOEJIT_NO_UNROLL
    for (int i = first; i < end; i += step) values[i] = value;
  }

  const SortJob& job_;
  Shared& shared_;
};

template <class Layer, class Shape>
MOEJIT_DEVICE void place_slots(const SortJob& job) {
  SlotPlacer<Layer, Shape>(job).run();
}

}  // namespace moejit::device
