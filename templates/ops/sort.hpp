// Align and token index: a stable counting sort of the slots by local expert.
// A block needs each expert's count before its own slots, and in all. With few slots each block counts them all, which
// costs less than a launch. With more, a first kernel counts each of a fixed number of chunks, and a block counts only
// its chunk's earlier slots.
#pragma once

#include "ops/jobs.hpp"
#include "parts/prefix_sum.hpp"
#include "parts/router.hpp"

namespace moejit::device {

/// Reads the local experts of slots `first`, `first + 32` and so on; -1 from `end` on.
template <class Layer, int N>
MOEJIT_DEVICE void load_experts(const SortJob& job, int first, int end, int (&experts)[N]) {
  const auto load_as = [&](const auto* ids) {
    MOEJIT_UNROLL
    for (int i = 0; i < N; ++i) {
      const i64 id = 32 * i < end - first ? i64{(ids + first)[32 * i]} : -1;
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

/// One more bin than there are experts takes the slots that are left out, so that counting needs no branch.
template <class Layer>
struct Histogram {
  int bins[Layer::local_experts + 1];

  MOEJIT_DEVICE void add(int expert) { ptx::atomic_add(bins + smaller<u32>(expert, Layer::local_experts), 1); }
};

/// A warp takes 32 x Shape::depth slots at a time, and adds them to `histogram_for(the first of them)`.
template <class Layer, class Shape, class HistogramFor>
MOEJIT_DEVICE void count_range(const SortJob& job, int begin, int end, HistogramFor histogram_for) {
  MOEJIT_NO_UNROLL
  for (int first = begin + 32 * Shape::depth * warp_index(); first < end; first += Shape::depth * Shape::threads) {
    int experts[Shape::depth];
    load_experts<Layer>(job, first + lane_index(), end, experts);
    Histogram<Layer>* histogram = histogram_for(first);
    MOEJIT_UNROLL
    for (const int expert : experts) histogram->add(expert);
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
  auto& counts = shared_as<Histogram<Layer>, Shape::shared_bytes>();
  const int begin = ptx::block_index() * job.chunk_slots;
  share_in_block<Shape>(experts, [&](int expert) { counts.bins[expert] = 0; });
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  count_range<Layer, Shape>(job, begin, smaller(begin + job.chunk_slots, job.slots), [&](int) { return &counts; });
  ptx::sync_block();
  share_in_block<Shape>(experts, [&](int i) { job.chunk_counts[ptx::block_index() * experts + i] = counts.bins[i]; });
}

template <class Layer, class Shape>
class SlotPlacer {
 public:
  MOEJIT_DEVICE explicit SlotPlacer(const SortJob& job)
      : job_(job), shared_(shared_as<Shared, Shape::shared_bytes>()) {}

  MOEJIT_DEVICE void run() {
    const int block_slot = ptx::block_index() * warps * job_.warp_slots;
    const int first = block_slot + warp_index() * job_.warp_slots;
    const int end = smaller(first + job_.warp_slots, job_.slots);
    const int chunk = job_.chunk_blocks.divide(ptx::block_index());
    share_in_block<Shape>(experts, [&](int expert) {
      MOEJIT_UNROLL
      for (Histogram<Layer>& counts : shared_.counts) counts.bins[expert] = 0;
    });
    ptx::sync_block();
    // `count_slots` has waited already, so the ids can be read while it runs.
    if (!is_chunked()) ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();

    count_range<Layer, Shape>(job_, chunk * job_.chunk_slots, is_chunked() ? block_slot : job_.slots,
                              [&](int slot) { return &shared_.counts[slot < block_slot ? earlier : total]; });
    const int expert = count_own_slots(first, end);
    const u32 peers = first < end ? lanes_with(expert) : 0;
    if (is_chunked()) {
      ptx::wait_for_previous_kernel();
      add_chunks(chunk);
    }
    ptx::sync_block();
    share_in_block<Shape>(experts, [&](int i) { accumulate(i); });
    ptx::sync_block();
    if (warp_index() == 0) lay_out_experts();
    ptx::sync_block();
    place(first, end, expert, peers);
    pad();
  }

 private:
  static constexpr int experts = Layer::local_experts;
  static constexpr int warps = Shape::threads / 32;
  static_assert(warps % Shape::depth == 0, "what a warp counts at a time must not straddle a block's first slot");

  // The histograms: of earlier blocks' slots, of each warp's, and of all. Without chunks the last starts as that of
  // all but the earlier blocks'.
  static constexpr int earlier = 0, first_warp = 1, total = warps + 1;

  struct Shared {
    alignas(16) int padded[experts];
    alignas(16) int starts[experts];
    Histogram<Layer> counts[total + 1];
    int used;
  };

  [[nodiscard]] MOEJIT_DEVICE bool is_chunked() const { return job_.chunk_counts != nullptr; }

  [[nodiscard]] MOEJIT_DEVICE int expert_of(int slot, int end) const {
    int expert[1];
    load_experts<Layer>(job_, slot, end, expert);
    return expert[0];
  }

  /// Goes backwards, to end with the experts of the warp's first slots.
  MOEJIT_DEVICE int count_own_slots(int first, int end) {
    int expert = -1;
    MOEJIT_NO_UNROLL
    for (int slot = first + ((end - first - 1) & ~31); slot >= first; slot -= 32) {
      expert = expert_of(slot + lane_index(), end);
      shared_.counts[first_warp + warp_index()].add(expert);
    }
    return expert;
  }

  MOEJIT_DEVICE void add_chunks(int own_chunk) {
    // With fewer experts than threads, several threads share an expert's chunks.
    constexpr int sharers = Shape::threads >= 4 * experts ? 4 : Shape::threads >= 2 * experts ? 2 : 1;
    static_assert(Shape::chunks % sharers == 0);
    share_in_block<Shape>(sharers * experts, [&](int i) {
      int counts[Shape::chunks / sharers];
      MOEJIT_UNROLL
      for (int j = 0; j < Shape::chunks / sharers; ++j) counts[j] = (job_.chunk_counts + i)[j * sharers * experts];
      int before = 0;
      int all = 0;
      MOEJIT_UNROLL
      for (int j = 0; j < Shape::chunks / sharers; ++j) {
        before += j * sharers < own_chunk - i / experts ? counts[j] : 0;
        all += counts[j];
      }
      ptx::atomic_add(&shared_.counts[earlier].bins[i % experts], before);
      ptx::atomic_add(&shared_.counts[total].bins[i % experts], all);
    });
  }

  /// Afterwards histogram w counts all the slots before warp w's.
  MOEJIT_DEVICE void accumulate(int expert) {
    int counts[warps];
    MOEJIT_UNROLL
    for (int warp = 0; warp < warps; ++warp) counts[warp] = shared_.counts[warp].bins[expert];
    const int all = shared_.counts[total].bins[expert] += is_chunked() ? 0 : counts[earlier];
    const int rows = job_.block_rows.value();
    shared_.padded[expert] = job_.block_rows.divide(all + rows - 1) * rows;
    MOEJIT_UNROLL
    for (int warp = 1; warp < warps; ++warp) shared_.counts[warp].bins[expert] = counts[warp] += counts[warp - 1];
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

  MOEJIT_DEVICE void place(int first, int end, int expert, u32 peers) {
    int* placed = shared_.counts[warp_index()].bins;
    MOEJIT_NO_UNROLL
    while (first < end) {
      const int slot = first + lane_index();
      first += 32;
      const int next = first < end ? expert_of(slot + 32, end) : -1;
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
      expert = next;
      peers = lanes_with(expert);
    }
  }

  /// The whole grid shares this. The last warps take the first experts, since they are the likeliest to be idle.
  MOEJIT_DEVICE void pad() {
    const int warp = (warps - 1 - warp_index()) * ptx::block_count() + ptx::block_index();
    const int all_warps = warps * ptx::block_count();
    MOEJIT_NO_UNROLL
    for (int expert = warp; expert < experts; expert += all_warps) {
      const int start = shared_.starts[expert];
      const int count = shared_.counts[total].bins[expert];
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
