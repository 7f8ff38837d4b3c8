// The persistent kernel's stages, each with a barrier that says it is full and one that says it may be filled again.
#pragma once

#include "parts/job_queue.hpp"

namespace moejit::device {

/// Every role has a copy, and goes through the same stages in the same order.
template <class Stage, class Shape>
struct StageRing {
  Stage* stages;
  ptx::Barrier* full;
  ptx::Barrier* empty;
  RingPosition<Shape::stages> position;
  RingPosition<Shape::stages> terms_position{Shape::stages - 1};

  /// `gathered` says that cp.async wrote some of it, through the generic proxy.
  MOEJIT_DEVICE Stage& wait_until_full(bool gathered) {
    ptx::wait_for_phase(&full[position.index], position.parity);
    if (gathered) ptx::fence_async_proxy();
    return stages[position.index];
  }
  MOEJIT_DEVICE Stage& wait_until_empty() {
    ptx::wait_for_phase(&empty[position.index], position.parity ^ 1);
    return stages[position.index];
  }
  MOEJIT_DEVICE void wait_until_next_is_empty() const {
    StageRing ahead = *this;
    ahead.position.advance();
    ahead.wait_until_empty();
  }
  [[nodiscard]] MOEJIT_DEVICE ptx::Barrier* filling() const { return &full[position.index]; }
  /// What turns a descriptor in the first stage into the one in this stage.
  [[nodiscard]] MOEJIT_DEVICE u32 descriptor_offset() const { return position.index * u32{sizeof(Stage) / 16}; }

  /// The weights that hold this step's scales and zeros; call it once in each step. Those may serve several steps, so
  /// they take the stages' room for them in turns of their own. No more of them than there are stages can be in use.
  MOEJIT_DEVICE auto& holder_of_terms(u32 k) {
    if (k % stages->weights.terms_depth == 0) terms_position.advance();
    return stages[terms_position.index].weights;
  }

  /// For so many of the multiplying warps. Both blocks of a pair fill each one's stage, so both must know.
  MOEJIT_DEVICE void release(int index, int warps = 1) {
    ptx::sync_warp();
    if (lane_index() >= Shape::blocks_per_ticket * warps) return;
    Shape::blocks_per_ticket == 2 ? ptx::arrive_in(lane_index() % 2, &empty[index]) : ptx::arrive(&empty[index]);
  }

  /// For a role that waits on neither barrier, and so needs no parity.
  MOEJIT_DEVICE void skip(int count) { position.index = (position.index + count) % Shape::stages; }

  /// A feeding warp lets stages go by unfilled, and makes its usual arrivals on them.
  MOEJIT_DEVICE void pass_over(int count, int arrivals) {
    MOEJIT_NO_UNROLL
    for (int i = 0; i < count; ++i, position.advance()) {
      wait_until_empty();
      if (ptx::elect_one()) ptx::arrive(filling(), arrivals);
    }
  }
};

}  // namespace moejit::device
