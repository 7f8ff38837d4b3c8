// The simulator's templates/ptx/pair.hpp.
#pragma once

#include "ptx/barrier.hpp"

#define MOEJIT_IN_PAIRS

namespace moejit::device::ptx {

inline int rank_in_pair() { return block_index() % 2; }
MOEJIT_SIMULATED void sync_pair();
MOEJIT_SIMULATED void arrive_in(int rank, Barrier* barrier);
MOEJIT_SIMULATED void send_to(int rank, int* shared, int value, Barrier* barrier);
inline int receive(const int* shared, Barrier* barrier, int parity) {
  wait_for_phase(barrier, parity);
  return *shared;
}
MOEJIT_SIMULATED void copy_box_to_both(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3,
                                       Barrier* barrier, u64 policy);

}  // namespace moejit::device::ptx
