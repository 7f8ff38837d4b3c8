// The experts and weights of a few tokens' slots, which every block works out for itself.
#pragma once

#include "parts/router.hpp"
#include "parts/slot_list.hpp"

namespace moejit::device {

/// Lives in shared memory.
template <class G, class Shape>
struct FewChoices {
  using Layer = typename G::Layer;
  static constexpr int slots = Shape::tokens * Layer::slots_per_token;
  /// That one block multiplies.
  static constexpr int most_experts = G::up ? 1 : slots;

  int slot_experts[slots];  // Local, or -1
  float slot_weights[slots];
  int experts[most_experts];  // The distinct ones
  int expert_count;

  /// For a GEMM alone. Where a list repeats a slot, every block must give it the same expert.
  MOEJIT_DEVICE void list_slots(const Args& args) {
    const int slot = ptx::thread_index();
    static_assert(slots <= Shape::threads);
    if (slot < slots) slot_experts[slot] = -1;
    ptx::sync_block();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    const SlotList<Layer, Shape::threads> list(args);
    const float weight = slot < args.tokens * Layer::top_k ? list.weight_of(slot) : 0.0F;
    list.for_each(0, list.size(),
                  [&](int /*entry*/, int listed, int expert) { ptx::atomic_max(&slot_experts[listed], expert); });
    if (slot < slots) slot_weights[slot] = weight;
  }

  MOEJIT_DEVICE int select(const Args& args, TokenRouter<Layer>& router, int rounds) {
    if (!routes(args)) return -1;
    const int lane = lane_index();
    int* mine = slot_experts + warp_index() * Layer::slots_per_token;
    if (lane < Layer::shared_slices) mine[Layer::top_k + lane] = Layer::local_experts + lane;
    const int id = router.select(rounds);
    if (lane < Layer::top_k) mine[lane] = local_expert<Layer>(args, id);
    return id;
  }

  MOEJIT_DEVICE void weigh(const Args& args, TokenRouter<Layer>& router, int id) {
    const int lane = lane_index();
    if (routes(args)) {
      const float weight = router.weigh(id);
      if (lane < Layer::top_k) {
        slot_weights[warp_index() * Layer::slots_per_token + lane] = weight;
        if (!G::up && ptx::block_index() == 0) report_choice(args, warp_index(), id, weight);
      }
    }
    // The last warps take the shared expert, since the first ones are busy.
    const int token = Shape::threads / 32 - 1 - warp_index();
    if (!G::up && Layer::shared_slices > 0 && token < args.tokens) {
      const float weight = shared_weight<Layer>(args, token);
      if (lane < Layer::shared_slices) slot_weights[token * Layer::slots_per_token + Layer::top_k + lane] = weight;
    }
  }

  MOEJIT_DEVICE void list_distinct_experts(const Args& args) {
    const int used_slots = args.tokens * Layer::slots_per_token;
    int count = 0;
    MOEJIT_NO_UNROLL
    for (int slot = lane_index(); slot - lane_index() < used_slots; slot += 32) {
      const int expert = slot < used_slots ? slot_experts[slot] : -1;
      bool first = expert >= 0;
      MOEJIT_UNROLL
      for (int earlier = 0; earlier < slots; ++earlier) first &= (earlier >= slot) | (slot_experts[earlier] != expert);
      const u32 firsts = ptx::ballot(first);
      if (first) experts[count + ptx::count_bits(firsts & ((1U << lane_index()) - 1))] = expert;
      count += ptx::count_bits(firsts);
    }
    if (lane_index() == 0) expert_count = count;
  }

  /// Whether the expert is a local one that no earlier slot has. The whole warp calls it.
  [[nodiscard]] MOEJIT_DEVICE bool is_first_with(int expert, int slot) const {
    bool repeated = false;
    MOEJIT_UNROLL
    for (int first = 0; first < slots; first += 32) {
      const int earlier = first + lane_index();
      repeated |= (earlier < slot) & (slot_experts[smaller(earlier, slot)] == expert);
    }
    return ptx::ballot(repeated || expert < 0) == 0;
  }

  /// The token's first slot with this expert, or -1, and the weight of all its slots with it.
  [[nodiscard]] MOEJIT_DEVICE SortedRow use_of(int expert, int token) const {
    SortedRow use{-1, 0.0F};
    MOEJIT_UNROLL
    for (int choice = Layer::slots_per_token - 1; choice >= 0; --choice) {
      const int slot = token * Layer::slots_per_token + choice;
      const bool matches = slot_experts[slot] == expert;
      const float weight = slot_weights[slot];
      use.slot = matches ? slot : use.slot;
      use.weight += matches ? weight : 0.0F;
    }
    return use;
  }

 private:
  /// Warp t routes token t. The shuffle shows the compiler that a warp takes the branch as a whole.
  static MOEJIT_DEVICE bool routes(const Args& args) { return ptx::shuffle(warp_index(), 0) < args.tokens; }
};

}  // namespace moejit::device
