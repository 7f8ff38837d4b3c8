// The simulator's templates/ptx/barrier.hpp.
#pragma once

#include "ptx/thread.hpp"

namespace moejit::device::ptx {

struct alignas(8) Barrier {
  u64 state;
};

MOEJIT_SIMULATED void init_barrier(Barrier* barrier, int arrivals);
inline void fence_async_proxy() {}
inline void fence_async_proxy_global() {}
inline bool elect_one() { return sync_warp(), thread_index() % 32 == 7; }
MOEJIT_SIMULATED void arrive(Barrier* barrier, int count = 1);
MOEJIT_SIMULATED void expect_bytes(Barrier* barrier, int bytes);
MOEJIT_SIMULATED void arrive_expecting(Barrier* barrier, int bytes);
MOEJIT_SIMULATED void arrive_after_copies(Barrier* barrier);
MOEJIT_SIMULATED void wait_for_phase(Barrier* barrier, int parity);
inline void prefetch_map(const TensorMap* /*map*/) {}
MOEJIT_SIMULATED void copy_box(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3, Barrier* barrier,
                               u64 policy);
MOEJIT_SIMULATED void store_run(void* global, const void* shared, int bytes, u64 policy);
MOEJIT_SIMULATED void wait_until_runs_are_read();
MOEJIT_SIMULATED void wait_until_runs_are_stored();

}  // namespace moejit::device::ptx
