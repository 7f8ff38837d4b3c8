// Two blocks that are launched as a cluster, and so run together and can reach each other's shared memory (sm_90).
#pragma once

#include "ptx/barrier.hpp"

#define MOEJIT_IN_PAIRS __cluster_dims__(2, 1, 1)

namespace moejit::device::ptx {

/// 0 or 1.
MOEJIT_DEVICE int rank_in_pair() { return block_index() % 2; }

/// Waits for every thread of both blocks that has not exited, and makes their new barriers usable.
MOEJIT_DEVICE void sync_pair() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/// The same place in the block of that rank.
MOEJIT_DEVICE u32 address_in(int rank, const void* shared) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(rank));
  return address;
}

MOEJIT_DEVICE void arrive_in(int rank, Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, barrier)) : "memory");
}

/// Stores a value in that block, where it counts as four bytes of the barrier's.
MOEJIT_DEVICE void send_to(int rank, int* shared, int value, Barrier* barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(address_in(rank, shared)),
      "r"(value), "r"(address_in(rank, barrier))
      : "memory");
}

/// The other end of `send_to`.
MOEJIT_DEVICE int receive(const int* shared, Barrier* barrier, int parity) {
  wait_for_phase(barrier, parity);
  // The wait alone acquires only within the block.
  asm volatile(
      "{\n.reg .pred done;\nmbarrier.test_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n}" ::"r"(
          shared_address(barrier)),
      "r"(parity)
      : "memory");
  return *shared;
}

/// Like `copy_box`, but one read of L2 lands in both blocks, and counts on each one's barrier.
MOEJIT_DEVICE void copy_box_to_both(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3,
                                    Barrier* barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(shared_address(shared)),
      "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(shared_address(barrier)), "h"(u16{3}), "l"(policy)
      : "memory");
}

}  // namespace moejit::device::ptx
