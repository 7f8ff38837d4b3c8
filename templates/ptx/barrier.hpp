// Shared-memory barriers that count arrivals and bytes, and the copies that complete on them (sm_90).
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

struct alignas(8) Barrier {
  u64 state;
};

MOEJIT_DEVICE void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

/// True for one lane of the warp. Unlike a test of the lane's index, it shows ptxas that one lane issues what follows.
MOEJIT_DEVICE bool elect_one() {
  int elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.s32 %0, 1, 0, one;\n}" : "=r"(elected));
  return elected != 0;
}

/// Orders this thread's view of shared memory before what TMA and wgmma do with it next.
MOEJIT_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// The same for global memory.
MOEJIT_DEVICE void fence_async_proxy_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

MOEJIT_DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

MOEJIT_DEVICE void arrive(Barrier* barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(count) : "memory");
}

MOEJIT_DEVICE void expect_bytes(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

MOEJIT_DEVICE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

/// Makes one of the barrier's counted arrivals when all of this thread's earlier `copy_async` calls have landed.
MOEJIT_DEVICE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

/// Waits until the phase of this parity is complete. On a new barrier, parity 1 passes at once.
MOEJIT_DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\nretry:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry;\n}" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

MOEJIT_DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

/// Copies one box of a four-dimensional tensor. Elements outside the tensor arrive as zeros and count as bytes.
MOEJIT_DEVICE void copy_box(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3, Barrier* barrier,
                            u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

/// Starts to store a multiple of 16 bytes from shared memory.
MOEJIT_DEVICE void store_run(void* global, const void* shared, int bytes, u64 policy) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes), "l"(policy)
               : "memory");
}

/// The shared memory of this thread's runs may then be used again.
MOEJIT_DEVICE void wait_until_runs_are_read() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// The runs that were read are then as good as this thread's own stores.
MOEJIT_DEVICE void wait_until_runs_are_stored() {
  asm volatile("cp.async.bulk.wait_group 0;\nfence.proxy.async.global;" ::: "memory");
}

}  // namespace moejit::device::ptx
