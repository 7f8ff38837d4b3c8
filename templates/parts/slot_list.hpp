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

  [[nodiscard]] MOEJIT_DEVICE float weight_of(u32 slot) const {
    return args_.weights.data == nullptr ? 1.0F : load_float(args_.weights, slot / Layer::top_k, slot % Layer::top_k);
  }

  /// Nothing says which slots a list of blocks leaves out.
  [[nodiscard]] MOEJIT_DEVICE bool may_skip(u32 slot) const {
    return !has_ids() || local_expert<Layer>(args_, id_of(slot)) < 0;
  }

  /// Calls `work(entry, slot, local expert)` for the entries in this range that are neither padding nor skipped.
  template <class Work>
  MOEJIT_DEVICE void for_each(int first, int end, Work work) const {
    if (has_ids()) {
      visit(
          first, end, end,
          [&](int entry) {
            return Listed{entry, id_of(entry)};
          },
          [&](int entry, const Listed& listed) {
            if (const int expert = local_expert<Layer>(args_, listed.expert); expert >= 0) work(entry, entry, expert);
          });
      return;
    }
    const SlotBlocks& blocks = args_.blocks;
    const int used = blocks.used == nullptr ? end : *blocks.used;
    visit(
        first, end, used,
        [&](u32 entry) {
          return Listed{blocks.slots[entry], blocks.experts[entry / blocks.block_rows]};
        },
        [&](int entry, const Listed& listed) {
          if (is_index(listed.slot, slots()) && is_index(listed.expert, Layer::local_experts)) {
            work(entry, listed.slot, listed.expert);
          }
        });
  }

 private:
  struct Listed {
    int slot;
    int expert;
  };

  /// Two entries are loaded before anything waits, even for `used`.
  template <class Load, class Use>
  static MOEJIT_DEVICE void visit(int first, int end, int used, Load load, Use use) {
    MOEJIT_NO_UNROLL
    for (int entry = first + ptx::thread_index(); entry < end; entry += 2 * Threads) {
      const bool two = entry + Threads < end;
      const Listed listed[2] = {load(entry), load(two ? entry + Threads : entry)};
      if (entry < used) use(entry, listed[0]);
      if (two && entry + Threads < used) use(entry + Threads, listed[1]);
      if (entry + 2 * Threads >= used) break;
    }
  }

  [[nodiscard]] MOEJIT_DEVICE bool has_ids() const { return args_.ids.data != nullptr; }
  [[nodiscard]] MOEJIT_DEVICE int id_of(u32 slot) const {
    return load_index(args_.ids, slot / Layer::top_k, slot % Layer::top_k);
  }
  [[nodiscard]] MOEJIT_DEVICE int slots() const { return args_.tokens * Layer::top_k; }
  [[nodiscard]] MOEJIT_DEVICE int start_of(int block) const {
    return smaller(block * ceil_div(size(), ptx::block_count()), size());
  }

  const Args& args_;
};

}  // namespace moejit::device
