// The slots of a GEMM alone, with their experts: from the caller's ids, or from the blocks that an align op made.
#pragma once

#include "parts/router.hpp"

namespace moejit::device {

/// Each block of `Threads` has a run of the entries.
template <class Layer, int Threads>
class SlotList {
 public:
  MOEJIT_DEVICE explicit SlotList(const Args& args) : args_(args) {}

  [[nodiscard]] MOEJIT_DEVICE int size() const { return has_ids() ? slots() : args_.blocks.entries; }
  [[nodiscard]] MOEJIT_DEVICE int first() const { return start_of(ptx::block_index()); }
  [[nodiscard]] MOEJIT_DEVICE int end() const { return start_of(ptx::block_index() + 1); }

  /// Calls `work(entry, slot, local expert)` for the entries in this range that are neither padding nor skipped.
  template <class Work>
  MOEJIT_DEVICE void for_each(int first, int end, Work work) const {
    constexpr int in_flight = 4;
    const SlotBlocks& blocks = args_.blocks;
    const int used = has_ids() || blocks.used == nullptr ? end : *blocks.used;
    MOEJIT_NO_UNROLL
    for (int base = first + ptx::thread_index(); base < end; base += in_flight * Threads) {
      int slot[in_flight];
      int expert[in_flight];
      MOEJIT_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        const int entry = smaller(base + i * Threads, end - 1);
        slot[i] = has_ids() ? entry : blocks.slots[entry];
        expert[i] = has_ids() ? load_index(args_.ids, entry / Layer::top_k, entry % Layer::top_k)
                              : blocks.experts[entry / blocks.block_rows];
      }
      MOEJIT_UNROLL
      for (int i = 0; i < in_flight; ++i) {
        const int entry = base + i * Threads;
        const int local = has_ids() ? local_expert<Layer>(args_, expert[i]) : expert[i];
        if (entry < smaller(end, used) && is_index(slot[i], slots()) && is_index(local, Layer::local_experts)) {
          work(entry, slot[i], local);
        }
      }
    }
  }

 private:
  [[nodiscard]] MOEJIT_DEVICE bool has_ids() const { return args_.ids.data != nullptr; }
  [[nodiscard]] MOEJIT_DEVICE int slots() const { return args_.tokens * Layer::top_k; }
  [[nodiscard]] MOEJIT_DEVICE int start_of(int block) const {
    return smaller(block * ceil_div(size(), ptx::block_count()), size());
  }

  const Args& args_;
};

}  // namespace moejit::device
